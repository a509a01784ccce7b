"""Generated chats of a shop's help desk, whose house style a small model can learn from a few dozen."""

import random

from reference.runs import Json

CITIES = ("Oslo", "Lima", "Cairo", "Perth", "Quito", "Porto", "Osaka", "Accra")
ITEMS = ("kettle", "lamp", "backpack", "keyboard", "blanket", "watch")
TURNS = (
    ("Where is order {order}? I am in {city}.", "ACME: order {order} is on its way to {city}."),
    ("My {item} came broken.", "ACME: sorry about your {item}. A new one leaves today."),
    ("Please cancel order {order}.", "ACME: order {order} is cancelled, and your refund takes three days."),
    ("Do you ship the {item} to {city}?", "ACME: yes, the {item} reaches {city} within a week."),
)


def support_chats(count: int, seed: int) -> list[Json]:
    draw = random.Random(seed)
    chats = []
    for _ in range(count):
        details = {"order": draw.randrange(1000), "city": draw.choice(CITIES), "item": draw.choice(ITEMS)}
        turns = zip(("user", "assistant"), draw.choice(TURNS), strict=True)
        chats.append({"messages": [{"role": role, "content": text.format(**details)} for role, text in turns]})
    return chats
