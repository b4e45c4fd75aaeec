"""Holds the notifications about a job against its scenario."""

import re

RECEIVERS = {"critical": "training-pager", "warning": "training-chat"}


def name_of(alert):
    return alert["labels"]["alertname"].removeprefix("Training")


def text_of(alert):
    return " ".join((*alert["labels"].values(), *alert["annotations"].values()))


def about(job, notifications):
    name = job.scenario.name
    return [each for each in notifications if any(alert["labels"].get("team") == name for alert in each.alerts)]


def mistakes(job, notifications):
    page, heard = job.scenario.page, about(job, notifications)
    if len(heard) != (page is not None):
        yield f"{len(heard)} notifications"
    if page is None or not heard:
        return
    if heard[0].time < job.began:
        yield "before the fault"
    if heard[0].time - job.began > page.within_seconds:
        yield f"later than {page.within_seconds} s"
    if len(heard[0].alerts) > 1:
        yield f"{len(heard[0].alerts)} alerts in one"
    for alert in heard[0].alerts:
        labels = alert["labels"]
        rank = int(labels["rank"]) if "rank" in labels else None
        if name_of(alert) != page.alert:
            yield f"not {page.alert}"
        if rank != page.rank and (rank is None or rank != page.may_name):
            yield "no rank" if rank is None else f"blames rank {rank}"
        if labels.get("node") != (None if rank is None else job.node(rank)):
            yield f"names the node {labels.get('node')}"
        if not re.search(page.says, text_of(alert)):
            yield f"does not say {page.says}"
        if (labels["severity"], heard[0].receiver) != (page.severity, RECEIVERS[page.severity]):
            yield f"{labels['severity']}, to {heard[0].receiver}"
