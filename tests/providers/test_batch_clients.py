import json

import pytest

from panoptes.core.calls import ModelSpec, Request, dialogue
from panoptes.providers import batches
from panoptes.providers.batches import BatchMatch, BatchState
from panoptes.providers.errors import CallError
from tests.providers.canned import APIS, batch_client_for, good

pytestmark = pytest.mark.sim("lab", batch_delay=None, answer="a\u2028b")


@pytest.fixture(params=APIS)
def model(request):
    return ModelSpec("lab/m", api=request.param)


def submit(model, token, *prompts):
    client = batch_client_for(model)
    lines = [
        client.line(token, n, Request(model, dialogue(text))) for n, text in enumerate(prompts)
    ]
    return client.submit(token, lines)


def test_each_request_gets_its_answer_or_its_failure(sim, model):
    kinds = ["expired", "context_overflow", "server_error", "blocked"]
    sim.configure(faults=[{"kind": kind, "marker": kind} for kind in kinds])
    client, batch_id = batch_client_for(model), submit(model, "t", "fine", *kinds)
    assert not client.poll(batch_id).ended
    sim.end_batches()
    state = client.poll(batch_id)
    results = dict(client.results(state, "t"))
    assert (state.ended, state.answered, state.failed) == (True, 1, 4)
    assert (results[0].text, results[0].simulated) == ("a\u2028b", True)
    assert [results[n].cause for n in (1, 2, 3)] == ["expired", "too_long", "server_error"]
    assert results[4].stop_reason == "blocked"


def test_a_cancelled_batch_keeps_what_was_answered(sim, model):
    sim.configure(batch_progress=0.5)
    client, batch_id = batch_client_for(model), submit(model, "t", *"abcd")
    client.cancel(batch_id)
    outcomes = [outcome for _, outcome in client.results(client.poll(batch_id), "t")]
    assert sorted(getattr(o, "cause", "answer") for o in outcomes) == [
        *["answer"] * 2,
        *["cancelled"] * 2,
    ]


def test_a_batch_whose_id_was_lost_is_found_among_lookalikes(sim, model, monkeypatch):
    monkeypatch.setattr(batches, "_PAGE", 2)
    client = batch_client_for(model)
    assert client.newest() is None
    after = submit(model, "earlier", "a")
    assert (client.newest(), client.find("ours", 1, after)) == (after, None)
    sim.configure(faults=[{"kind": "drop", "at": "batch", "count": 1}])
    with pytest.raises(CallError) as caught:
        submit(model, "ours", "a")
    assert caught.value.maybe_billed
    ours = client.newest()
    for number in range(3):
        submit(model, f"theirs{number}", "a")
    assert client.find("ours", 1, after) == BatchMatch(ours, certain=model.api != "messages")
    sim.end_batches()
    assert client.find("ours", 1, after) == BatchMatch(ours, certain=True)
    assert client.find("never", 1, after) is None


def test_another_accounts_list_proves_nothing(sim, model):
    with pytest.raises(CallError, match="does not list the earlier batch"):
        batch_client_for(model).find("t", 1, "batch_of_another_account")


def test_an_error_inside_a_200_does_not_read_as_no_batches(server, model):
    server.reply({"error": {"message": "Try later."}})
    with pytest.raises(CallError):
        batch_client_for(model).find("t", 1, None)


def test_a_download_that_lacks_an_answer_is_a_failure(server):
    result = {"type": "succeeded", "message": good("messages")}
    lines = [json.dumps({"custom_id": f"t-{n}", "result": result}) for n in range(2)]
    server.reply("\n".join(lines).encode()[:-5])
    state = BatchState("b", "ended", ended=True, answered=2, failed=0, downloads=("/results",))
    results = batch_client_for(ModelSpec("lab/m", api="messages")).results(state, "t")
    assert next(results)[0] == 0
    with pytest.raises(CallError, match="only 1 of the 2 answers"):
        next(results)
