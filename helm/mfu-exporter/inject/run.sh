# Runs a command with the agent's hooks ahead of whatever PYTHONPATH it has. It sets no other variable.
export PYTHONPATH="/mfu-exporter/exporter/cli/bootstrap${PYTHONPATH:+:$PYTHONPATH}"

# sshd gives its sessions none of its own variables, so this prints the option that does. It fails where the option
# would hide a setting of the job's, or this sshd does not take it. PYTHONUSERBASE outlasts `mpirun -x PYTHONPATH`.
for_sessions() (
  box=/mfu-exporter-start/busybox
  settings=$("$@" -T) || exit
  echo "$settings" | $box grep -Eiq '^(setenv |acceptenv [*P])' && exit 1
  option=SetEnv$(
    {
      for each in "PYTHONPATH=${PYTHONPATH%%:*}" PYTHONUSERBASE=/mfu-exporter-start/user-base; do
        $box grep -qs "${each%%=*}" /etc/environment /etc/security/pam_env.conf ~/.ssh/environment || echo "$each"
      done
      $box env | $box grep -E '^(MFU_EXPORTER_[A-Z_]*|KUBERNETES_SERVICE_HOST)='
    } | $box sed 's/["\\]/\\&/g; s/.*/ "&"/' | $box tr -d '\n'
  )
  "$@" -o "$option" -t && printf %s "$option"
)

if [ "${1##*/}" = sshd ] && _mfu_option=$(for_sessions "$@" 2>/dev/null </dev/null); then
  set -- "$@" -o "$_mfu_option"
fi

# A shell drops the variables whose names it could not use, such as a.b, so `env` gives them back.
_mfu_words=$#
[ -r /proc/self/environ ] && while IFS= read -r -d '' _mfu_each; do
  case ${_mfu_each%%=*} in [0-9]* | *[!A-Za-z0-9_]*) set -- "$_mfu_each" "$@" ;; esac
done </proc/self/environ
[ $# = "$_mfu_words" ] || set -- /mfu-exporter-start/busybox env -- "$@"
exec "$@"
