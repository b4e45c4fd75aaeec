# The image from which an init container copies the payload into a pod. From the root of a clone:
#   docker build --file contrib/payload/Dockerfile --tag YOUR_REGISTRY/mfu-exporter-payload:0.2.0 .

# This busybox is linked statically, so its shell also runs in a training image that has none.
ARG BASE=busybox:1.37.0-musl@sha256:1256f55742579badea94e3e2f574fc90021120f6c1aa01c87182566dfb950c39

FROM python:3.12-slim@sha256:05cda9777409a9c3ffddd94a4c476b79f0769a0b4857f0c7ed9226b6800b0d6f AS build
ARG BASE
COPY LICENSE /source/
COPY exporter /source/exporter
COPY contrib/payload /source/contrib/payload
# One version, with no links: busybox cannot copy a link over itself, and an init container may run twice.
RUN python /source/contrib/payload/build.py /built --base-image "$BASE" && cp -R /built/current/. /payload

FROM $BASE
COPY --from=build /payload /payload
RUN cp /bin/busybox /payload/sh
USER 65534
CMD ["cp", "-R", "/payload/.", "/opt/mfu-exporter"]
