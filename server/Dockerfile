# Build from the repository's root: docker build -f server/Dockerfile .
FROM python:3.11-slim

WORKDIR /src
COPY . .
# The server trains nothing, so it gets neither torch nor the engines.
RUN pip install --no-cache-dir --constraint constraints.txt --requirement server/requirements.txt \
    && pip install --no-cache-dir --no-deps . \
    && useradd --create-home --uid 10001 autotune \
    && install --directory --owner autotune /data

USER autotune
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz', timeout=4)"]
CMD ["autotune-server", "--host", "0.0.0.0", "--port", "8000", "--data-dir", "/data"]
