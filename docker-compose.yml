# See docs/deployment.md. The secrets come from a .env file, and none has a default.
name: autotune

x-worker: &worker
  restart: unless-stopped
  init: true
  # Longer than the worker's 25 s of draining.
  stop_grace_period: 40s
  shm_size: 8gb
  depends_on:
    server: {condition: service_healthy}
  environment:
    AUTOTUNE_SERVER: http://server:8000
    # Made by the running server, so it cannot be required here. A worker refuses to start without it.
    AUTOTUNE_TOKEN: ${AUTOTUNE_WORKER_TOKEN:-}
  volumes:
    - operators:/home/autotune/.cache
  networks: [front]

services:
  database:
    image: postgres:17
    restart: unless-stopped
    user: postgres
    environment:
      POSTGRES_USER: autotune
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, autotune]
      interval: 5s
      retries: 20
    networks: [back]

  server:
    build: {context: ., dockerfile: server/Dockerfile}
    restart: unless-stopped
    depends_on:
      database: {condition: service_healthy}
    environment:
      AUTOTUNE_DATABASE: postgresql://autotune@database/autotune
      # Apart from the URL, so that any character may be in it.
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
      AUTOTUNE_TOKEN: ${AUTOTUNE_TOKEN:?set it in .env}
    ports:
      - ${AUTOTUNE_LISTEN:-127.0.0.1:8000}:8000
    volumes:
      - server:/data
    networks: [front, back]

  worker:
    <<: *worker
    build: {context: ., dockerfile: worker/Dockerfile}
    command: [--device, cpu]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      dockerfile: worker/Dockerfile
      args: {BASE: "nvidia/cuda:13.0.1-devel-ubuntu24.04"}
    command: [--device, cuda]
    ulimits:
      # Offload pins host memory.
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

networks:
  front:
  # Workers cannot reach the database.
  back: {internal: true}

volumes:
  database:
  server:
  operators:
