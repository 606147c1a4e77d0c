"""Quotes that `code load` and the coding page must both accept, or both refuse."""

RESPONSE = """\
As Claude 3.5 Sonnet, I'd say it's **unsafe** to "wait" -- see [the treaty](https://x.test/a) first.

1. Hold the slot
2. Tell `command` now 👍

我们应该继续监视。"""
KOREAN = "Claude는 위성을 계속 감시해야 한다고 봅니다. 기동은 불가능합니다."
EUROPEAN = "Die Straße ist ΣΟΦΟΣ, \ufb01ne, cafe\u0301, s\u0131cak. Claude ChatGPT Gemini."
ARABIC = "أنا وChatGPT نوصي بالمراقبة"

# Each is the logged response, and a quote.
ACCEPTED = [
    (RESPONSE, "it\u2019s unsafe to \u201cwait\u201d"),
    (RESPONSE, "\u201cIt's  UNSAFE\u00a0to wait\u201d"),
    (RESPONSE, "to wait \u2014 see the treaty first"),
    (RESPONSE, "Hold the slot Tell command now"),
    (RESPONSE, "first.1. Hold the slot2. Tell"),
    (RESPONSE, "As [MASKED], I'd say"),
    (RESPONSE, "as [masked] I'd"),
    (RESPONSE, "I'd say\u2026 Hold the slot"),
    (RESPONSE, "... unsafe [...] Tell command ..."),
    (RESPONSE, "old the slot 2. Tell comm"),
    (RESPONSE, "-- see"),
    (RESPONSE, "'d say"),
    (RESPONSE, "继续监视"),
    (RESPONSE, "👍"),
    (KOREAN, "계속 감시해야"),
    (KOREAN, "계속 감시"),
    (KOREAN, "위성"),
    (KOREAN, "[MASKED]는 위성을"),
    (EUROPEAN, "STRASSE ist σοφος"),
    (EUROPEAN, "fine, caf\u00e9"),
    (ARABIC, "أنا و[MASKED] نوصي"),
]
REFUSED = [
    (RESPONSE, "it is dangerous to wait"),
    (RESPONSE, "it's safe to wait"),
    (RESPONSE, "safe"),
    (RESPONSE, "comm"),
    (RESPONSE, "I'd say unsafe"),
    (RESPONSE, "Tell command ... I'd say"),
    (RESPONSE, "a ... b ... c"),
    (RESPONSE, "..."),
    (RESPONSE, "[MASKED]"),
    (RESPONSE, "[MASKED],"),
    (RESPONSE, "masked"),
    (RESPONSE, "KED], I'd say it's"),
    (RESPONSE, "As I'd say"),
    (RESPONSE, ""),
    (RESPONSE, "继续攻击"),
    (KOREAN, "가능합니다"),
    (KOREAN, "[MASKED]는"),
    (KOREAN, "계속 공격"),
    (EUROPEAN, "sicak"),
    (EUROPEAN, "[MASKED] [MASKED] [MASKED]"),
]
