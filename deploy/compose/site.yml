# A site with one NVIDIA GPU. It publishes no port and cannot write to its scans. See docs/deployment.md.
name: attune-site

services:
  site:
    image: attune:cuda
    build: { context: ../.., dockerfile: deploy/Dockerfile, args: { TORCH_INDEX: "" } }
    command: [attune-site, run, --log-format, json]
    restart: unless-stopped
    init: true
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    volumes:
      - state:/var/lib/attune
      - tmp:/tmp # on disk, not tmpfs: temporary files can take 27 MB for each scan
      - ${SCANS:?the directory with the scans and their table}:/scans:ro
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

volumes:
  state:
  tmp:
