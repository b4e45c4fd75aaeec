"""What `promtool test rules` is to find at a given minute."""

from urllib.parse import urlencode


def equals(minute, expression, samples):
    expected = [{"labels": labels, "value": value} for labels, value in samples.items()]
    return {"expr": expression, "eval_time": f"{minute}m", "exp_samples": expected}


def firing(minute, *names):
    """Exactly these, each as its name less "Training", or as (that, rank)."""
    pairs = [alert if isinstance(alert, tuple) else (alert, None) for alert in names]
    labels = [f'{{alertname="Training{name}"' + ("}" if rank is None else f',rank="{rank}"}}') for name, rank in pairs]
    return equals(minute, 'count by (alertname, rank) (ALERTS{alertstate="firing"})', dict.fromkeys(labels, 1))


def silent_until(minute):
    return equals(minute, f'max_over_time(ALERTS{{alertstate="firing"}}[{minute}m])', {})


def cause(minute, labels):
    latest = "topk(1, max_over_time(run:training_drop_cause:timestamp[2h]))"
    return equals(minute, f"count by (cause, rank) ({latest})", {labels: 1})


def alerts(minute, name, *expected):
    """Exactly these of one name, each as (labels, annotations). The run is team/sft unless the labels say otherwise."""
    listed = []
    for own, annotations in expected:
        labels = {"namespace": "team", "run": "sft", "severity": "warning"} | own
        variables = {f"var-{key}": labels[key] for key in ("run", "namespace", "cluster", "slurm_job") if key in labels}
        link = {"dashboard_url": f"/d/mfu-run?{urlencode(variables)}"}
        listed.append({"exp_labels": labels, "exp_annotations": link | annotations})
    return {"alertname": f"Training{name}", "eval_time": f"{minute}m", "exp_alerts": listed}


def ever(minute, labels, *samples):
    """The only alerts that have fired up to then, by those labels."""
    fired = f'max_over_time(ALERTS{{alertstate="firing"}}[{minute}m])'
    return equals(minute, f"count by ({labels}) ({fired})", dict.fromkeys(samples, 1))
