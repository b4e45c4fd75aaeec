# Runs in the job's own image, to note the PYTHONUSERBASE that the policy cannot see and is about to replace.
if [ -n "$PYTHONUSERBASE" ]; then
  printf %s "$PYTHONUSERBASE" >/mfu-exporter-start/image-user-base
  /mfu-exporter-start/busybox ln -sfn "$PYTHONUSERBASE/bin" /mfu-exporter-start/user-base/bin
fi
exit 0
