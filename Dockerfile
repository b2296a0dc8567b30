# The image for target="kubernetes": see docs/other-schedulers.md.
FROM python:3.11-slim

RUN --mount=type=bind,target=/source pip install --no-cache-dir /source

# Pods run under the driver's user id, which has no name or home folder here.
ENV HOME=/tmp USER=blockseg
USER 1000
ENTRYPOINT ["blockseg"]
