# The init container. Its arguments are the texts of run.sh and user-base.pth.
# What the job's start depends on goes into a volume in memory, which a full disk cannot spoil.
set -e
mkdir -p /mfu-exporter-start/user-base/lib/any/site-packages
cd /mfu-exporter-start
cp -f /bin/busybox busybox
ln -sfn busybox sh
printf '%s\n' "$1" >run
printf '%s\n' "$2" >user-base/lib/any/site-packages/mfu-exporter.pth
: >image-user-base
for python in 2.7 $(seq 0 30 | sed "s|.*|3.& 3.&t|"); do
  ln -sfn any "user-base/lib/python$python"
done
# A pod's init containers can run again, and cp cannot replace a link to a folder.
rm -rf /mfu-exporter/* || true
if ! cp -R /payload/. /mfu-exporter; then
  echo "mfu-exporter: the payload was not copied, so this pod runs without the agent"
  rm -rf /mfu-exporter/* || true
fi
