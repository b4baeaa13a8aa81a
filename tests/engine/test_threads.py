"""One engine under any arrangement of threads, event loops and processes."""

import asyncio
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.rig import Rig, greedy, tokens

PROMPTS = [f"Caller {number} says" for number in range(8)]
# No main guard, and no PyTorch, which transformers would take seconds to import.
SCRIPT = """
import gc, os, signal, sys, threading, time
sys.modules["torch"] = None
from multigraft import LLM, SamplingParams, errors

model, adapter = sys.argv[1:]
endless = SamplingParams(max_tokens=1000, ignore_eos=True, n=64)

def answer(llm):
    params = SamplingParams(temperature=0)
    return llm.generate("Hello", params, lora_request=adapter, use_tqdm=False)[0].outputs
"""


@pytest.fixture
def run(tiny_model, make_adapter, tmp_path):
    def run(body):
        (tmp_path / "script.py").write_text(SCRIPT + textwrap.dedent(body))
        command = [sys.executable, tmp_path / "script.py", tiny_model, make_adapter(tiny_model)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=100)
        assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
        return result.stdout.split()

    return run


def test_event_loops_in_a_row_and_side_by_side(tiny_model):
    with Rig(tiny_model) as rig:
        wanted = [rig.answer(prompt) for prompt in PROMPTS[:2]]

        async def whole():
            return tokens((await rig.llm.agenerate(PROMPTS[0], greedy()))[0])

        async def streamed():
            deltas = rig.llm.astream(PROMPTS[1], greedy())
            return [token async for delta in deltas for token in tokens(delta)]

        assert [asyncio.run(whole()), asyncio.run(streamed())] == wanted
        with rig.held():
            loops = [rig.start(asyncio.run, ask()) for ask in (whole, streamed)]
        assert [loop.result() for loop in loops] == wanted
        assert max(step.num_sequences for step in rig.steps) == 3


def test_threads_that_ask_leave_and_rename_at_once(tiny_model, make_adapter):
    with Rig(tiny_model, make_adapter, max_cpu_loras=2, max_num_seqs=4) as rig:
        adapters = [None, *map(rig.adapter, range(3))] * 2
        wanted = [rig.answer(p, None, a) for p, a in zip(PROMPTS, adapters, strict=True)]

        def work(number):
            prompt, adapter, name = PROMPTS[number], adapters[number], f"name{number}"
            for _ in range(15):
                rig.llm.load_adapter(name, adapters[1 + number % 3])
                assert next(rig.llm.stream(prompt, greedy(500), lora_request=name)).error is None
                rig.llm.unload_adapter(name)
                assert rig.answer(prompt, None, adapter) == wanted[number]

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))


def test_use_after_a_fork_in_the_middle_of_a_stream(run):
    assert run("""
        llm = LLM(model, num_threads=2)
        wanted = answer(llm)
        stream = llm.stream("Go on", endless)
        next(stream)
        for use in (True, False):
            if not os.fork():
                signal.alarm(60)
                if use:
                    print(answer(llm) == wanted, llm.stats().kv_blocks_used)
                    try:
                        list(stream)
                    except errors.EngineClosedError as error:
                        print("fork" in str(error))
                llm.close()
                sys.exit()
            print(os.wait()[1], flush=True)
        print(answer(llm) == wanted)
    """) == ["True", "0", "True", "0", "0", "True"]


def test_ctrl_c_aborts_the_call_and_a_thread_may_outlive_the_main_one(run):
    assert run("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        llm = LLM(model)
        wanted = answer(llm)

        def interrupt():
            while not llm.stats().num_running:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)
            threading.main_thread().join()
            print(answer(llm) == wanted)

        threading.Thread(target=interrupt).start()
        try:
            llm.generate(["Go on"] * 1000, endless)
        except KeyboardInterrupt:
            stats = llm.stats()
            print(stats.num_running, stats.num_waiting, stats.kv_blocks_used)
    """) == ["0", "0", "0", "True"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_ten_engines_made_and_dropped_leave_no_threads_or_memory(run):
    figures = run("""
        for number in range(10):
            llm = LLM(model, num_threads=2, dtype="float32")
            answer(llm)
            if number % 2:
                llm.close()
            del llm
            print(threading.active_count(), len(os.listdir("/proc/self/task")))
            gc.collect()
            print(open("/proc/self/statm").read().split()[1])
    """)
    python_threads, all_threads, pages = (list(map(int, figures[at::3])) for at in range(3))
    assert python_threads == [1] * 10
    assert min(all_threads[-3:]) <= all_threads[0]
    weight_bytes = 2 * 49152 * 64 * 4
    assert (min(pages[-3:]) - max(pages[:3])) * os.sysconf("SC_PAGE_SIZE") < 2 * weight_bytes
