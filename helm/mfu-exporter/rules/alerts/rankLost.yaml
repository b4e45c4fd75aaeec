# Something broke, and this rank was the first to go. A rank that surely outlived another only followed it down, and
# is left out. So the earliest that it can have gone is held against the latest that the first can have.
# A failure is dated to a second, as clocks differ. A rank that vanished may have run until the scrape that missed it.
- alert: TrainingRankLost
  expr: |-
    rank:training_lost:timestamp{${unmuted}, ${scope}}
    and on (${run}) run:training_broken:ranks{${scope}}
    unless (
      rank:training_lost:timestamp{cause="vanished", ${scope}} or rank:training_lost:timestamp{${scope}} - 1
    ) > on (${run}) group_left () min by (${run}) (
      rank:training_lost:timestamp{cause="vanished", ${scope}} + ${rules.shortWindow in seconds} or rank:training_lost:timestamp{${scope}}
    )
  for: ${for}
  labels: ${labels}
  annotations:
    summary: >-
      Rank {{ $labels.rank }} of ${title} is lost
    description: >-
      Rank {{ $labels.rank }} of ${title}
      {{ if eq $labels.cause "vanished" }}vanished without finishing{{ else }}failed ({{ $labels.cause }}){{ end }},
      and has not come back in ${for}.
    cause: >-
      {{ $labels.cause }}
    ${links}
