# For GPUs: --build-arg EXTRAS=cuda --build-arg BASE=python:3.12-bookworm (Triton needs a compiler).
ARG BASE=python:3.12-slim-bookworm

FROM python:3.12-bookworm AS build
ARG EXTRAS=
COPY . /source
RUN python -m venv /opt/multigraft \
    && /opt/multigraft/bin/pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}" \
    && sh /source/docker/answer-to-vllm.sh /opt/multigraft

FROM ${BASE}
COPY --from=build /opt/multigraft /opt/multigraft
# As in vLLM's image, the user is root, since charts mount volumes that root owns, such as
# /root/.cache/huggingface. `--user multigraft` picks this one.
RUN useradd --create-home multigraft && install -d -o multigraft /home/multigraft/.cache
ENV PATH=/opt/multigraft/bin:$PATH MULTIGRAFT_PYTHON=/opt/multigraft/bin/python MULTIGRAFT_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["vllm", "serve"]
