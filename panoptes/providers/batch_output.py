"""One line of a batch's results file, read with no SDK, key or address."""

from msgspec.structs import replace

from panoptes.core.exchange import ModelResponse
from panoptes.core.models import Api, ModelSpec
from panoptes.providers.dialects import answer_in
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.triage import blocked_answer, complaint_in
from panoptes.providers.wire import Document, ReportedError

_NOWHERE = Endpoint("batch", "", "", (), "", "")


def read_batch_line(line: Document) -> tuple[Api, ModelResponse] | str:
    """The line's API and answer, or why it has none: errored, expired, cancelled or unreadable."""
    api: Api = "messages" if "result" in line else "chat"
    request_id = None
    match line:
        case {"result": {"type": "succeeded", "message": dict(body)}}:
            pass
        case {"response": {"status_code": 200, "body": dict(body), **rest}}:
            api, request_id = "responses" if "output" in body else "chat", rest.get("request_id")
        case {"result": {"type": "expired"}} | {"error": {"code": "batch_expired"}}:
            return "expired"
        case {"result": {"type": "canceled"}} | {"error": {"code": "batch_cancelled"}}:
            return "cancelled"
        case {"result": {"error": error}} | {"response": {"body": error}} | {"error": dict(error)}:
            body = {"error": error}
        case _:
            return "unreadable"
    try:
        answer = answer_in(body, ModelSpec("batch/", api=api, max_tokens=10_000_000))
    except ReportedError as error:
        blocked = blocked_answer(complaint_in(error.document, None), _NOWHERE)
        return (api, blocked) if blocked else "errored"
    except Exception:  # a file can hold anything
        return "unreadable"
    return api, replace(answer, request_id=request_id) if isinstance(request_id, str) else answer
