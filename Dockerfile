FROM python:3.12-bookworm AS build
COPY . /source
RUN python -m venv /opt/multigraft && /opt/multigraft/bin/pip install --no-cache-dir /source

FROM python:3.12-slim-bookworm
COPY --from=build /opt/multigraft /opt/multigraft
RUN useradd --create-home multigraft && install -d -o multigraft /home/multigraft/.cache
USER multigraft
ENV PATH=/opt/multigraft/bin:$PATH
EXPOSE 8000
ENTRYPOINT ["multigraft", "serve", "--host", "0.0.0.0"]
