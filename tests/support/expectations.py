"""What `promtool test rules` is to find at a given minute."""


def equals(minute, expression, samples):
    expected = [{"labels": labels, "value": value} for labels, value in samples.items()]
    return {"expr": expression, "eval_time": f"{minute}m", "exp_samples": expected}


def firing(minute, *alerts):
    """Exactly these, each as its name less "Training", or as (that, rank)."""
    pairs = [alert if isinstance(alert, tuple) else (alert, None) for alert in alerts]
    labels = [f'{{alertname="Training{name}"' + ("}" if rank is None else f',rank="{rank}"}}') for name, rank in pairs]
    return equals(minute, 'count by (alertname, rank) (ALERTS{alertstate="firing"})', dict.fromkeys(labels, 1))


def silent_until(minute):
    return equals(minute, f'max_over_time(ALERTS{{alertstate="firing"}}[{minute}m])', {})


def cause(minute, labels):
    return equals(minute, "count by (cause, rank) (run:training_drop_cause:score)", {labels: 1})
