"""The order in which a list of text requests takes the slots."""

from collections.abc import Hashable, Sequence

from .protocols import R
from .requests import ScheduledRequest


def admission_order(caps: Sequence[int], attempt_ids: Sequence[int], groups: Sequence[Hashable]) -> list[int]:
    """Indices: the largest cap first, so that the batch does not end on one long request, and then the lowest id.

    A group stays together, at the place that its largest cap and its lowest id give it.
    """
    members: dict[Hashable, list[int]] = {}
    for index in sorted(range(len(caps)), key=lambda index: (-caps[index], attempt_ids[index])):
        members.setdefault(groups[index], []).append(index)
    ranked = sorted(members.values(), key=lambda own: (-caps[own[0]], min(attempt_ids[index] for index in own)))
    return [index for own in ranked for index in own]


def in_admission_order(requests: Sequence[ScheduledRequest[R]]) -> Sequence[ScheduledRequest[R]]:
    """Requests with one prompt are a group: seated together, they share its prefill. Unranked ones keep their order."""
    ranks = [request.job.rank for request in requests]
    if None in ranks:
        return requests
    caps = [rank.max_tokens for rank in ranks if rank]
    attempt_ids = [rank.attempt_id for rank in ranks if rank]
    prompts = [request.job.prompts[0][0].numpy().tobytes() for request in requests]
    return [requests[index] for index in admission_order(caps, attempt_ids, prompts)]
