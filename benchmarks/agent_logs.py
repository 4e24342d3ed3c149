"""An agent's logs, made up: a clerk looks things up in a shop's records, and half of its attempts succeed."""

from __future__ import annotations

import random
from typing import Any

ATTEMPTS = 8  # at each task
_FIELDS = {
    "status": ("packed", "shipped", "held", "delivered"),
    "carrier": ("post", "courier", "freight"),
    "city": ("Lyon", "Porto", "Graz", "Leeds"),
    "payment": ("card", "invoice", "voucher"),
    "item": ("lamp", "kettle", "chair", "radio"),
    "warranty": ("valid", "expired", "none"),
    "return": ("open", "closed", "none"),
    "customer": ("new", "regular", "business"),
}
SYSTEM = "\n".join(
    [
        "You are a clerk in a shop. Decide whether an order may be refunded. Call one tool in each turn, by writing "
        "its name and the order's number, and then wait for its result. Never guess what a tool would say. Once you "
        "are sure, answer with refund or refuse. These are your tools:",
        *(
            f"get_{field}(order): looks up the {field} that the records hold for this order. It returns one of "
            f"{', '.join(values)}. It fails if there is no such order."
            for field, values in _FIELDS.items()
        ),
    ]
)


def attempts(task: int, turns: int = 6) -> list[dict[str, Any]]:
    """Each has `turns` turns of the model, give or take one. SmolLM2's template takes calls only as text."""
    rng = random.Random(task)
    order, record = rng.randrange(10, 100), {field: rng.choice(values) for field, values in _FIELDS.items()}
    rows = []
    for number in range(ATTEMPTS):
        chat = [("system", SYSTEM), ("user", f"May order {order} be refunded?")]
        for field in rng.choices(list(_FIELDS), k=turns - 2 + number % 3):
            chat += [("assistant", f"get_{field}({order})"), ("tool", f"The {field} is: {record[field]}.")]
        chat.append(("assistant", "refund" if number % 2 else "refuse"))
        messages = [{"role": role, "content": content} for role, content in chat]
        rows.append({"task": task, "messages": messages, "success": number % 2 == task % 2})
    return rows
