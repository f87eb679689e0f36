"""Small tasks for a model with tools. A model wrote them, and what counts as their answers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    question: str
    # The result of each tool that the task needs.
    results: dict[str, str]
    # What a right answer holds. No question gives it away.
    facts: tuple[str, ...]


def _tool(name: str, description: str, /, **types: str) -> dict:
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TOOLS = [
    _tool("get_weather", "Current weather in a city.", city="string"),
    _tool("get_price", "Price of a product in the shop.", product="string"),
    _tool("track_order", "Status of an order.", order_id="integer"),
    _tool("find_phone", "Phone number of a contact.", name="string"),
]

TASKS = [
    Task("What is the weather in Oslo?", {"get_weather": '{"celsius": 7, "sky": "rain"}'}, ("7",)),
    Task("How warm is it in Cairo right now?", {"get_weather": "34 C, sunny"}, ("34",)),
    Task("I land in Lima soon. What's the temperature?", {"get_weather": '{"celsius": 19}'}, ("19",)),
    Task("Tell me what the sky is like in Turin.", {"get_weather": "fog"}, ("fog",)),
    Task("weather tokyo", {"get_weather": '{"celsius": 23, "wind": "calm"}'}, ("23",)),
    Task("Is it below zero in Riga? Give the figure.", {"get_weather": "It is 4 degrees."}, ("4",)),
    Task("How much is a kettle?", {"get_price": '{"dollars": 29}'}, ("29",)),
    Task("What does the shop charge for a desk lamp?", {"get_price": "$41.50"}, ("41.5",)),
    Task("Price of a bicycle helmet, please.", {"get_price": '{"price": 63, "currency": "EUR"}'}, ("63",)),
    Task("I want an umbrella. What will it cost me?", {"get_price": "12 dollars"}, ("12",)),
    Task("Look up what a toaster costs.", {"get_price": '{"dollars": 38, "in_stock": true}'}, ("38",)),
    Task("Can I get a backpack for under 100? Say the price.", {"get_price": "57"}, ("57",)),
    Task("Where is order 5521?", {"track_order": '{"location": "Leipzig"}'}, ("leipzig",)),
    Task("When will order 88 arrive?", {"track_order": "Arrives on Thursday."}, ("thursday",)),
    Task("Check on order number 3017 for me.", {"track_order": '{"status": "cancelled"}'}, ("cancel",)),
    Task("My order 940 is late. What is going on?", {"track_order": "Held at customs"}, ("customs",)),
    Task("Status of order 12?", {"track_order": '{"status": "delivered"}'}, ("delivered",)),
    Task("Who is carrying order 7730?", {"track_order": '{"carrier": "DHL", "days": 2}'}, ("dhl",)),
    Task("What is Maria's phone number?", {"find_phone": "555-0142"}, ("0142",)),
    Task("I need to ring Dr. Okafor. Number?", {"find_phone": '{"phone": "555-0177"}'}, ("0177",)),
    Task("Find the number of Chen Wei.", {"find_phone": '{"mobile": "555-0109"}'}, ("0109",)),
    Task("How do I reach Tom by phone?", {"find_phone": "Tom Baker: 555-0163"}, ("0163",)),
    Task("Give me Priya's number.", {"find_phone": '["555-0188"]'}, ("0188",)),
    Task("Which number do I dial for the contact Lars?", {"find_phone": "555-0125"}, ("0125",)),
    Task(
        "What is the weather in Bern, and what does a raincoat cost?",
        {"get_weather": '{"celsius": 11}', "get_price": '{"dollars": 74}'},
        ("11", "74"),
    ),
    Task(
        "Where is order 61, and what is Ana's phone number?",
        {"track_order": "In Porto", "find_phone": "555-0131"},
        ("porto", "0131"),
    ),
    Task(
        "Tell me the price of a fan and the temperature in Seville.",
        {"get_price": "26 dollars", "get_weather": "39 C"},
        ("26", "39"),
    ),
    Task(
        "Get me Omar's number. Also, how much is a phone charger?",
        {"find_phone": '{"phone": "555-0156"}', "get_price": '{"dollars": 18}'},
        ("0156", "18"),
    ),
    Task(
        "First check order 204, then the weather in Dublin.",
        {"track_order": '{"status": "packed"}', "get_weather": '{"celsius": 13}'},
        ("packed", "13"),
    ),
    Task(
        "I need two things: the price of a tent and the status of order 9.",
        {"get_price": "$145", "track_order": "shipped"},
        ("145", "shipped"),
    ),
    Task("What is the capital of France?", {}, ("paris",)),
    Task("How many days are in a week? Use digits.", {}, ("7",)),
    Task("Who wrote Hamlet?", {}, ("shakespeare",)),
    Task("What is the opposite of hot?", {}, ("cold",)),
    Task("Translate 'thank you' into Spanish.", {}, ("gracias",)),
    Task("Which planet is the largest?", {}, ("jupiter",)),
]
