# docker compose --file deploy/compose.yaml up --build
name: convserve

services:
  convserve:
    build: ..
    image: convserve
    command: [serve, --device=cuda]
    # Taken from your shell, where they are set.
    environment:
      - CONVSERVE_MODELS
      - CONVSERVE_API_KEY
      - HF_TOKEN
    ports:
      - 127.0.0.1:8000:8000 # set CONVSERVE_API_KEY before you open this to others
    volumes:
      - cache:/cache
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    restart: unless-stopped
    stop_grace_period: 35s # --grace + --timeout + 3
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  cache:
