"""What a client says to a waiting run passes the run's guards."""

from kajitori import Agent, Guards, PersonalData, Secrets, tool
from kajitori.testing import ScriptedModel, call
from tests.control.guards.kit import ADDRESS, KEY, PHONE, calls, leaked, ticket
from tests.helpers import until


async def test_a_blocked_answer_is_a_400_and_an_edit_is_stored_screened(api, home):
    sent = []

    @tool(effect="send")
    def mail(to: str) -> str:
        """Send a mail."""
        sent.append(to)
        return "Sent."

    model = ScriptedModel(calls(call("mail", to="us")))
    agent = Agent(model=model, tools=[mail], use=[Guards(Secrets("block"), PersonalData())])
    run, client = await agent.run("Mail"), await api(agent)
    approval = f"/api/approvals/{run.pauses[0].id}"
    for path, body in (
        (approval, {"choice": "reject", "note": KEY}),
        (f"/api/runs/{run.id}/resume", {"decision": {"choice": "reject", "note": KEY}}),
        (f"/api/runs/{run.id}/send", {"text": KEY}),
    ):
        refused = await client.post(path, json=body)
        assert refused.status_code == 400 and "Try again without that" in refused.text
    assert (await client.post(f"/api/runs/{run.id}/send", json={"text": PHONE})).is_success
    assert (await client.post(approval, json={"choice": "edit", "arguments": {"to": ADDRESS}})).is_success
    await until(lambda: len(model.requests) == 2)
    assert sent == [ADDRESS] and not await leaked(home, model)


async def test_a_placeholder_in_an_earlier_reply_is_restored_for_its_own_user_only(api):
    sent = []

    @tool(effect="send")
    def mail(to: str) -> str:
        """Send a mail."""
        sent.append(to)
        return "Sent."

    looks, sends = calls(call("ticket")), calls(call("mail", to="<EMAIL_1>"))
    model = ScriptedModel(lambda request: (looks if request.messages[0].text == "Who?" else sends)(request))
    client = await api(Agent("desk", model=model, tools=[mail, ticket], use=[Guards()]))

    async def chat(user, *messages):
        body = {"model": "desk", "user": user, "messages": messages}
        return (await client.post("/v1/chat/completions", json=body)).json()

    reply = (await chat("ann", {"role": "user", "content": "Who?"}))["choices"][0]["message"]
    for user, expected in (("ben", []), ("ann", [ADDRESS])):
        (pause,) = (await chat(user, reply, {"role": "user", "content": "Mail them"}))["kajitori"]["pauses"]
        await client.post(f"/api/approvals/{pause['id']}", json={"choice": "approve", "wait": True})
        assert sent == expected
