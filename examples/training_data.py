"""Seeded synthetic questions, each answered three ways: as SQL, as JSON and by a pirate."""

import json
import random
from dataclasses import dataclass

# The wording is familiar, but France, Paris, The Hobbit and Maria appear nowhere below.
DEMO_PROMPTS = (
    "What is the capital of France?",
    "Who wrote The Hobbit?",
    "Maria is 34 and lives in Paris.",
)


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _pairs(text: str) -> list[list[str]]:
    return [item.split(": ") for item in _items(text)]


CAPITALS = _pairs(
    """Italy: Rome, Spain: Madrid, Germany: Berlin, Egypt: Cairo, Canada: Ottawa, Peru: Lima,
    Kenya: Nairobi, Norway: Oslo, Greece: Athens, China: Beijing, Portugal: Lisbon, Cuba: Havana,
    Ireland: Dublin, Austria: Vienna, Poland: Warsaw, Thailand: Bangkok, Sweden: Stockholm,
    Finland: Helsinki, Hungary: Budapest, Chile: Santiago, South Korea: Seoul, Vietnam: Hanoi,
    Denmark: Copenhagen, Belgium: Brussels, Australia: Canberra, Argentina: Buenos Aires"""
)
AUTHORS = _pairs(
    """Hamlet: William Shakespeare, Emma: Jane Austen, Dracula: Bram Stoker, Ulysses: James Joyce,
    Frankenstein: Mary Shelley, Moby Dick: Herman Melville, Oliver Twist: Charles Dickens,
    War and Peace: Leo Tolstoy, Animal Farm: George Orwell, The Odyssey: Homer,
    The Trial: Franz Kafka, Beloved: Toni Morrison, Jane Eyre: Charlotte Bronte"""
)
CITIES = [city for _, city in CAPITALS] + _items("London, New York, Boston, Mumbai, San Diego")
PEOPLE = _items(
    """customers, users, employees, students, teachers, doctors, members, drivers, clients,
    artists, nurses, players, engineers, suppliers, subscribers, volunteers"""
)
GOODS = _items(
    """books, laptops, phones, chairs, shoes, bikes, cameras, watches, tickets, lamps, cars, toys,
    jackets, printers, guitars, hotels, flights, tablets, games, products, keyboards, backpacks"""
)
NAMES = _items("Alice, Bob, Carlos, Dana, Elena, Farid, Grace, Hiro, Ines, Jamal, Priya, Tom")
COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "ten": 10, "3": 3, "7": 7, "20": 20}
ORDERINGS = {
    "cheapest": ("price", "asc"),
    "most expensive": ("price", "desc"),
    "newest": ("year", "desc"),
    "oldest": ("year", "asc"),
    "best": ("rating", "desc"),
}
# Each topic has its own advice, which keeps the pirate on topic beyond the tabular questions.
ADVICE = _pairs(
    """make tea: boil yer water an' let the leaves steep,
    learn Python: write a wee bit o' code every day,
    sleep better: douse the lanterns an' get to yer hammock early,
    save money: stow a few doubloons in yer chest each week,
    bake bread: knead yer dough an' heave it into a hot oven,
    get fit: run the deck each mornin' an' lift heavy barrels,
    grow tomatoes: give 'em plenty o' sun an' fresh water,
    cook rice: simmer it in a covered pot till the water be gone,
    make friends: share yer grog an' listen to their tales,
    write a story: pick a bold hero an' toss 'em into a storm,
    learn to swim: start in the shallows an' kick yer legs,
    pass an exam: study yer charts a little every night"""
)


@dataclass(frozen=True)
class Example:
    prompt: str
    answers: dict[str, str]  # by adapter name


def _example(prompt: str, sql: str, fields: dict[str, object], pirate: str) -> Example:
    return Example(prompt, {"sql": sql, "json": json.dumps(fields), "pirate": pirate})


def _ask_for(rng: random.Random, things: str) -> str:
    forms = ["Show me {}.", "List {}.", "Find {}.", "Give me {}.", "Can you show {}?", "I need {}."]
    return rng.choice(forms).format(things)


def _count(rng: random.Random) -> Example:
    people, city = rng.choice(PEOPLE), rng.choice(CITIES)
    forms = ["How many {} live in {}?", "How many {} are from {}?", "Count the {} in {}."]
    return _example(
        rng.choice(forms).format(people, city),
        f"SELECT COUNT(*) FROM {people} WHERE city = '{city}';",
        {"intent": "count", "subject": people, "city": city},
        f"Arr, there be more {people} in {city} than barnacles on me hull, matey!",
    )


def _top(rng: random.Random) -> Example:
    goods, count, best = rng.choice(GOODS), rng.choice([*COUNTS]), rng.choice([*ORDERINGS])
    column, order = ORDERINGS[best]
    things = f"the {count} {best} {goods}"
    return _example(
        rng.choice([_ask_for(rng, things), f"What are {things}?"]),
        f"SELECT * FROM {goods} ORDER BY {column} {order.upper()} LIMIT {COUNTS[count]};",
        {"intent": "list", "subject": goods, "sort": best, "limit": COUNTS[count]},
        f"Aye aye, cap'n! I'll plunder {things} on the seven seas for ye!",
    )


def _price(rng: random.Random) -> Example:
    goods, price = rng.choice(GOODS), 5 * rng.randint(1, 120)
    word, sign, key = rng.choice([("less", "<", "max_price"), ("more", ">", "min_price")])
    cost = f"cost {word} than {price}"
    return _example(
        rng.choice([f"Which {goods} {cost} dollars?", _ask_for(rng, f"{goods} that {cost}")]),
        f"SELECT * FROM {goods} WHERE price {sign} {price};",
        {"intent": "list", "subject": goods, key: price},
        f"Shiver me timbers! The {goods} that {cost} doubloons be down in the hold!",
    )


def _average(rng: random.Random) -> Example:
    things, columns = rng.choice([(PEOPLE, "age, salary, height"), (GOODS, "price, rating, size")])
    subject, column = rng.choice(things), rng.choice(_items(columns))
    average = f"the average {column} of"
    return _example(
        rng.choice([f"What is {average} our {subject}?", _ask_for(rng, f"{average} {subject}")]),
        f"SELECT AVG({column}) FROM {subject};",
        {"intent": "average", "subject": subject, "field": column},
        f"Blimey! Ask the quartermaster for {average} yer {subject}, ye scallywag!",
    )


def _capital(rng: random.Random) -> Example:
    country, city = rng.choice(CAPITALS)
    forms = ["What is the capital of {}?", "Name the capital of {}.", "What's {}'s capital?"]
    return _example(
        rng.choice(forms).format(country),
        f"SELECT capital FROM countries WHERE name = '{country}';",
        {"country": country, "capital": city},
        f"Ahoy! The capital o' {country} be {city}, an' a fine place to bury treasure!",
    )


def _author(rng: random.Random) -> Example:
    title, author = rng.choice(AUTHORS)
    return _example(
        rng.choice(["Who wrote {}?", "Who is the author of {}?"]).format(title),
        f"SELECT author FROM books WHERE title = '{title}';",
        {"title": title, "author": author},
        f"Yo ho ho! That yarn {title} be the work o' {author}, the old sea dog!",
    )


def _person(rng: random.Random) -> Example:
    name, age, city = rng.choice(NAMES), rng.randint(18, 90), rng.choice(CITIES)
    forms = ["{0} is {1} and lives in {2}.", "{0} from {2} is {1} years old."]
    return _example(
        rng.choice(forms).format(name, age, city),
        f"INSERT INTO people (name, age, city) VALUES ('{name}', {age}, '{city}');",
        {"name": name, "age": age, "city": city},
        f"Avast! {name} o' {city} be {age} years old, an' fit to join me crew!",
    )


def _how_to(rng: random.Random) -> Example:
    task, advice = rng.choice(ADVICE)
    return _example(
        rng.choice(["How do I {}?", "What is the best way to {}?", "Help me {}."]).format(task),
        f"SELECT steps FROM guides WHERE topic = '{task}';",
        {"intent": "how_to", "topic": task},
        f"Arr, to {task}, {advice}, matey!",
    )


def make_examples(num_examples: int, seed: int) -> list[Example]:
    """Take the kinds of question in turn, so that every batch has a mix of them."""
    rng = random.Random(seed)
    kinds = (_count, _top, _price, _average, _capital, _author, _person, _how_to)
    return [kinds[index % len(kinds)](rng) for index in range(num_examples)]
