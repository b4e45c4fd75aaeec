# The image from which an init container copies the payload into a pod. From the root of a clone:
#   docker build --file contrib/payload/Dockerfile --tag YOUR_REGISTRY/mfu-exporter-payload:0.2.0 .
FROM python:3.12-slim AS build
COPY LICENSE /source/
COPY exporter /source/exporter
COPY contrib/payload /source/contrib/payload
RUN python /source/contrib/payload/build.py /payload

# This busybox is linked statically, so its shell also runs in a training image that has none.
FROM busybox:1.37-musl
COPY --from=build /payload /payload
RUN cp /bin/busybox /payload/sh
USER 65534
CMD ["cp", "-R", "/payload/.", "/opt/mfu-exporter"]
