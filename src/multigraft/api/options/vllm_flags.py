"""The flags of `vllm serve`, old ones included, and what becomes of each here.

The command line, `LLM`'s options and docs/flags.md all follow this table. In it:

    --flag          takes no value, and also has the form --no-flag
    --flag=         takes one value
    --flag=a|b      takes one value, and a and b ask for nothing, as empty and false values do
    --flag...       takes every word up to the next flag
    -f,--flag=      has another name
    --flag.key=     is a key of a flag whose value is JSON
    VLLM_NAME=      is an environment variable
"""

from enum import Enum
from typing import NamedTuple


class Verdict(Enum):
    HONOURED = "honoured"
    HARMLESS = "harmless"
    REPLACED = "replaced"  # by something that serves as well, with a line in the log
    REFUSED = "refused"


class Row(NamedTuple):
    verdict: Verdict
    note: str
    engine: str = ""  # flags that are also options of vLLM's EngineArgs
    server: str = ""


HONOURED, HARMLESS, REPLACED, REFUSED = Verdict
NO_PROCESSORS = (
    "structured_outputs, allowed_token_ids, logit_bias and bad_words can restrict an output"
)

TABLE = (
    Row(HONOURED, "the model", """
        --model= --tokenizer= --revision= --tokenizer-revision= --download-dir= --hf-token=
        --dtype= --device= -q,--quantization= --quantization-config= --load-format=
        --hf-config-path= --hf-overrides= --rope-scaling= --rope-theta= --max-model-len=
        VLLM_ALLOW_LONG_MAX_MODEL_LEN="""),
    Row(HONOURED, "pooling", """
        --runner= --convert= --task= --pooler-config= --override-pooler-config="""),
    Row(HONOURED, "sampling", """
        --seed= --generation-config= --override-generation-config= --logprobs-mode=
        --max-logprobs= --reasoning-config="""),
    Row(HONOURED, "steps and memory", """
        --max-num-seqs= --max-num-batched-tokens= --long-prefill-token-threshold=
        --scheduling-policy= --block-size= --kv-cache-memory-bytes= --enable-prefix-caching
        --device-memory-utilization,--gpu-memory-utilization= -tp,--tensor-parallel-size=
        -dp,--data-parallel-size=1 --enforce-eager""", """
        --max-num-queued-reqs= --shutdown-timeout="""),
    Row(HONOURED, "speculation", """
        -sc,--speculative-config= --spec-method= --spec-model= --spec-tokens= --speculative-model=
        --num-speculative-tokens="""),
    Row(HONOURED, "adapters", "--max-loras= --max-cpu-loras= --max-lora-rank=", """
        --lora-modules... VLLM_LORA_RESOLVER_CACHE_DIR= VLLM_ALLOW_RUNTIME_LORA_UPDATING="""),
    Row(HONOURED, "images", """
        --language-model-only --limit-mm-per-prompt= --mm-processor-kwargs= --media-io-kwargs=
        --mm-processor-cache-gb= --allowed-media-domains... --allowed-local-media-path="""),
    Row(HONOURED, "chats", "--served-model-name... --reasoning-parser=", """
        --chat-template= --chat-template-content-format= --default-chat-template-kwargs=
        --trust-request-chat-template --response-role= --return-tokens-as-token-ids
        --enable-force-include-usage --enable-auto-tool-choice --tool-call-parser=
        --exclude-tools-when-tool-choice-none --enable-tokenizer-info-endpoint"""),
    Row(HONOURED, "HTTP", server="""
        --config= --host= --port= --uds= --api-key... --root-path= --ssl-keyfile= --ssl-certfile=
        --ssl-ca-certs= --ssl-cert-reqs= --ssl-ciphers= --enable-ssl-refresh --allowed-origins=
        --allowed-methods= --allowed-headers= --allow-credentials --enable-request-id-headers
        --disable-fastapi-docs --h11-max-header-count= --h11-max-incomplete-event-size=
        VLLM_API_KEY= VLLM_ENABLE_RESPONSES_API_STORE="""),
    Row(HONOURED, "logs and traces", "--enable-log-requests --max-log-len=", """
        --otlp-traces-endpoint="""),

    Row(HARMLESS, "kernels, compilation and graphs are the engine's choice", """
        -O,--optimization-level= --performance-mode= -cc,--compilation-config= --kernel-config=
        -ac,--attention-config= --additional-config= --attention-backend= --moe-backend=
        --linear-backend= --mamba-backend= --mamba-ssu-algorithm= --gdn-prefill-backend=
        --kda-prefill-backend= --kda-decode-backend= --sparse-indexer-topk-backend=
        --ir-op-priority= --monokernel --enable-flashinfer-autotune --enable-bf16x3-router-gemm
        --disable-cascade-attn --model-impl= --engram-config= --use-fp64-gumbel
        --cudagraph-capture-sizes... --cuda-graph-sizes... --max-cudagraph-capture-size=
        --max-seq-len-to-capture= --max-context-len-to-capture= --guided-decoding-backend=
        --guided-decoding-disable-fallback --structured-outputs-config.backend=
        --structured-outputs-config.disable_fallback="""),
    Row(HARMLESS, "the scheduler has one way of working", """
        --async-scheduling --enable-chunked-prefill --stream-interval= --max-num-active-seqs=
        --max-num-scheduled-tokens= --long-prefill-token-threshold-adaptive --watermark=
        --scheduler-reserve-full-isl --prefill-schedule-interval= --max-num-partial-prefills=
        --max-long-partial-prefills= --num-scheduler-steps= --multi-step-stream-outputs
        --scheduler-delay-factor= --preemption-mode= --max-paddings= --num-lookahead-slots=
        --disable-async-output-proc --ngram-prompt-lookup-min= --ngram-prompt-lookup-max=
        --spec-decoding-acceptance-method= --speculative-disable-by-batch-size=
        --speculative-draft-tensor-parallel-size= --speculative-max-model-len=
        --speculative-model-quantization= --speculative-disable-mqa-scorer"""),
    Row(HARMLESS, "the cache has one layout, and recurrent state is float32", """
        --prefix-caching-hash-algo= --prefix-cache-retention-interval= --prefix-match-unit=
        --disable-hybrid-kv-cache-manager --enable-extensible-kv-cache --kv-sharing-fast-prefill
        --kv-cache-dtype-skip-layers... --calculate-kv-scales --swa-bounded-replay
        --use-v2-block-manager --mamba-cache-dtype= --mamba-ssm-cache-dtype= --mamba-cache-mode=
        --mamba-block-size= --enable-mamba-shared-prefix-checkpoint --use-replayssm
        --replayssm-buffer-len= --enable-mamba-cache-stochastic-rounding
        --mamba-cache-philox-rounds="""),
    Row(HARMLESS, "nothing is offloaded or put to sleep", """
        --swap-space= --cpu-offload-gb= --cpu-offload-params... --offload-backend=
        --offload-params... --offload-group-size= --offload-num-in-group= --offload-prefetch-step=
        --kv-offloading-size= --kv-offloading-backend= --enable-sleep-mode --sleep-mode-backend=
        --sleep-mode-offload-cudagraph --sleep-preserve-parameter-names...
        --enable-cumem-allocator --enable-nccl-comm-suspend"""),
    Row(HARMLESS, "the engine starts and places its own workers", """
        --distributed-executor-backend= --worker-use-ray --engine-use-ray --ray-workers-use-nsight
        --master-addr= --master-port= --distributed-timeout-seconds=
        --cpu-distributed-timeout-seconds= --numa-bind --numa-bind-nodes... --numa-bind-cpus...
        --disable-custom-all-reduce -ep,--enable-expert-parallel --enable-ep-weight-filter
        --enable-eplb --eplb-config= --expert-placement-strategy= --all2all-backend= --enable-dbo
        --ubatch-size= --dbo-decode-token-threshold= --dbo-prefill-token-threshold= --enable-hc-sp
        --enable-batch-sharded-sampling -dcp,--decode-context-parallel-size= --dcp-comm-backend=
        --dcp-q-replicate --dcp-kv-cache-interleave-size= --cp-kv-cache-interleave-size=
        -dpb,--data-parallel-backend= -dpa,--data-parallel-address= -dpp,--data-parallel-rpc-port=
        --dp-sync-interval= --disable-nccl-for-dp-synchronization --elastic-ep-max-dp-size=
        --enable-shm-tensor-arena --shm-tensor-arena-slots= --shm-tensor-arena-slot-mb=
        --renderer-num-workers= --tokenizer-pool-size= --tokenizer-pool-type= --watchdog-config=
        """, """
        -asc,--api-server-count= --disable-frontend-multiprocessing
        --data-parallel-supervisor-port= --dp-supervisor-probe-interval-s=
        --dp-supervisor-probe-timeout-s= --dp-supervisor-probe-failure-threshold="""),
    Row(HARMLESS, "the model's files decide how it loads, and none of its code runs", """
        --trust-remote-code --code-revision= --skip-tokenizer-init --ignore-patterns...
        --safetensors-load-strategy= --safetensors-prefetch-num-threads=
        --safetensors-prefetch-block-size= --model-loader-extra-config= --pt-load-map-location=
        --max-parallel-loading-workers= --use-tqdm-on-load --allow-deprecated-quantization
        --qlora-adapter-name-or-path= --fail-on-environ-validation"""),
    Row(HARMLESS, "adapters are always on, in every layout, and on the vision tower too", """
        --enable-lora --lora-dtype= --lora-extra-vocab-size= --fully-sharded-loras
        --specialize-active-lora --enable-mixed-moe-lora-format --enable-moe-shared-loras
        --enable-lora-bias --max-lora-cls-labels= --enable-tower-connector-lora"""),
    Row(HARMLESS, "images are prepared, cached and encoded in one way, and video is refused", """
        --mm-processor-device= --mm-processor-cache-type= --disable-mm-preprocessor-cache
        --mm-hasher-algorithm= --mm-shm-cache-max-object-size-mb= --mm-tensor-ipc=
        --mm-ipc-gpu-memory-gb= --mm-device-do-normalize --mm-encoder-tp-mode=
        --mm-encoder-attn-backend= --mm-encoder-attn-dtype= --mm-encoder-fp8-scale-path=
        --mm-encoder-fp8-scale-save-path= --mm-encoder-fp8-scale-save-margin=
        --interleave-mm-strings --skip-mm-profiling --disable-chunked-mm-input
        --video-pruning-rate= --video-pruning-method= --ec-manager-config=
        --enable-mm-processor-stats""", "--trust-request-mm-kwargs"),
    Row(HARMLESS, "the log's lines and the metrics are fixed", """
        --disable-log-stats --disable-log-requests --aggregate-engine-logging --logging-config=
        --enable-logging-iteration-details --show-hidden-metrics-for-version= --kv-cache-metrics
        --kv-cache-metrics-sample= --custom-histogram-buckets= --cudagraph-metrics
        --enable-mfu-metrics --collect-detailed-traces... --enable-layerwise-nvtx-tracing
        --jit-monitor-mode= --jit-monitor-verbose""", """
        --log-level= --log-config-file= --log-error-stack --uvicorn-log-level= --enable-log-deltas
        --disable-uvicorn-access-log --disable-access-log-for-endpoints="""),
    Row(HARMLESS, "it is always so, or it tunes a route that is not served", server="""
        --enable-reasoning --enable-prompt-tokens-details --enable-server-load-tracking
        --enable-offline-docs --enable-flash-late-interaction --cohere-format=
        --cohere-is-reasoning-model --output-tmp-dir="""),

    Row(REPLACED, "the cache follows dtype, so it is as precise or more, and may hold fewer tokens",
        "--kv-cache-dtype=auto|bfloat16"),
    Row(REPLACED, "kv_cache_memory_bytes sizes the cache", "--num-gpu-blocks-override="),
    Row(REPLACED, "the model's config.json, tokenizer files and Jinja template are used",
        "--tokenizer-mode=auto|hf|slow --config-format=auto|hf"),
    Row(REPLACED, "each server computes its own prompts, and shares no cache and no events",
        "--kv-transfer-config= --kv-events-config="),
    Row(REPLACED, "no plugin is run, so a parser's name must be a built-in one", server="""
        --tool-call-parser-plugin,--tool-parser-plugin= --reasoning-parser-plugin="""),
    Row(REPLACED, "the client runs its tools, and a request for a hosted one is refused", server="""
        --tool-server="""),
    Row(REPLACED, "answers are never logged", server="--enable-log-outputs"),
    Row(REPLACED, "an idle stream gets no comments, so raise a proxy's read timeout", server="""
        --sse-keep-alive-interval=0"""),
    Row(REPLACED, "there is no profiler, and /metrics has the figures", "--profiler-config="),

    Row(REFUSED, "only decoders that write text are served, so use transformers for other models",
        "-dc,--diffusion-config=", "--omni"),
    Row(REFUSED, "each engine encodes its own images, so send the image itself", """
        --mm-encoder-only --enable-mm-embeds --ec-transfer-config="""),
    Row(REFUSED, "an image chooses no adapter, so name one in each request", "--default-mm-loras="),
    Row(REFUSED, "one engine runs on one machine, so set tensor_parallel_size", """
        -pp,--pipeline-parallel-size=1 -pcp,--prefill-context-parallel-size=1 -n,--nnodes=1
        -r,--node-rank=0"""),
    Row(REFUSED, "use --replicas with --ray-address, or start one server for each replica", """
        -dpn,--data-parallel-rank=0 -dpr,--data-parallel-start-rank=0
        -dpl,--data-parallel-size-local=1 -dph,--data-parallel-hybrid-lb
        -dpe,--data-parallel-external-lb -dpm,--data-parallel-multi-port-external-lb
        --enable-elastic-ep --enable-fault-tolerance --fault-tolerance-config=""", "--headless"),
    Row(REFUSED, "set CUDA_VISIBLE_DEVICES", "--device-ids="),
    Row(REFUSED, "set max_model_len to the window", "--disable-sliding-window"),
    Row(REFUSED, "set hf_overrides", "--long-lora-scaling-factors... --override-attention-dtype="),
    Row(REFUSED, "give a prompt as text or token ids", "--enable-prompt-embeds"),
    Row(REFUSED, NO_PROCESSORS, "--logits-processors... --logits-processor-pattern="),
    Row(REFUSED, "give the options in each request's structured_outputs", """
        --structured-outputs-config= --guided-decoding-disable-any-whitespace
        --guided-decoding-disable-additional-properties"""),
    Row(REFUSED, "give reasoning_effort or thinking_token_budget in each request", server="""
        --reasoning-effort-budgets= --reasoning-effort-map=
        --anthropic-disabled-thinking-effort=auto|none"""),
    Row(REFUSED, "mark each tool as strict", server="--tool-strict-level=auto"),
    Row(REFUSED, "an adapter is applied whole, so save one without the other modules",
        "--lora-target-modules..."),
    Row(REFUSED, "send new weights as an adapter, with load_adapter", """
        --worker-extension-cls= --weight-transfer-config= --enable-prompt-adapter""", """
        --prompt-adapters... VLLM_LORA_RESOLVER_HF_REPO_LIST="""),
    Row(REFUSED, "the engine's classes cannot be replaced", """
        --worker-cls=auto --scheduler-cls= --model-class-overrides= --io-processor-plugin="""),
    Row(REFUSED, "an output has tokens and logprobs, and /metrics has the totals", """
        --enable-return-routed-experts --return-sampling-mask --aux-output-config=
        --enable-trace-replay --per-request-spec-decode-metrics=none""", """
        --enable-per-request-metrics --enable-metrics"""),
    Row(REFUSED, "text is not watermarked, so use transformers for that", "--watermark-config="),
    Row(REFUSED, "system_fingerprint is the adapter's digest", server="""
        --fingerprint-mode=full|hash --fingerprint-value="""),
    Row(REFUSED, "put that in a proxy", server="--middleware="),
    Row(REFUSED, "use the routes in docs/http.md", "--checkpoint-prepare-on-startup", """
        --grpc --grpc-port= --tokens-only --enable-scale-out"""),
    Row(REFUSED, "--max-num-queued-reqs and --request-memory-bytes bound requests", """
        --max-num-queued-tokens=""", """
        VLLM_MAX_N_SEQUENCES=16384 VLLM_MAX_COMPLETION_PROMPTS=1024 VLLM_MAX_STOP_STRINGS=4
        VLLM_MAX_NUM_BAD_WORDS=128 VLLM_MAX_BAD_WORDS_TOTAL_TOKENS=1024
        VLLM_HTTP_MAX_REQUEST_BODY_SIZE=33554432"""),
    Row(REFUSED, "give the model's folder, and its names in --served-model-name", server="""
        VLLM_MODEL_REDIRECT_PATH= VLLM_SKIP_MODEL_NAME_VALIDATION=0"""),
    Row(REFUSED, "edit a copy of the template, and give it as --chat-template", server="""
        VLLM_SYSTEM_START_DATE= VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS=0"""),
)  # fmt: skip
