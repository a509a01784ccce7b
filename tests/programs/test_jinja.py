"""The template interpreter against Jinja itself, as transformers sets it up."""

import json
import random
import subprocess

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from reference.runs import BIN

VARIABLES = {
    "text": " \u2003Él said: 'a,b',\n \"c\" 日本🙂\x1f ",
    "items": [3, 1, 2, 1],
    "words": ["pear", "Apple", "fig", "apple"],
    "people": [{"name": "Bo", "age": 3, "pet": {"kind": "cat"}}, {"name": "Al", "age": 2.5, "pet": {"kind": None}}],
    "table": {"z": [1.0, 1e-7, 1e22, True, None], "B": {}, "a": "é\"'\\\t\x7f\u200b🙂", "items": []},
    "nothing": None,
}

EXPRESSIONS = r"""
1 + 2 * 3 - 4, 7 // 2, -7 // 2, -7 % 3, 7 % -3, 7 / 2, 1.5 * 2, -items[0], 2 * 3 ~ 4, 'ab' * 2, items + [0], true + 1
1 < 2, 2 <= 2, 'a' > 'b', 1 >= 1.5, 1 == 1.0, items != [3], (1, 2) == [1, 2], table == table, absent == absent
'said' in text, 2 in items, 'z' in table, 5 not in items, not 1 in items, 1 in absent, not 0 and [] or 'x', 0 and 1
'a' if items else 'b', 'a' if 0 else 'b' if 1 else 'c', ('a' if 0) is defined, (), (1,), {'a': {'b': 1}}, 'a' "b"
'\n\t\\\'\x41\u00e9\d', none, None, True, text, table, people[0].pet.kind, people.1['name'], table['items']
items[-1], items[9] is defined, items[1:], items[:-1], items[::-1], items[-9:9:2], items[3:0:-2], text[-5:], text[2]
text | length, items | count, table | length, absent | length, text | trim, 'xxaxx' | trim('x'), 5 | trim
text | upper, text | lower, 'aB cD' | capitalize, "o'neil mc-x" | title, "o'neil mc-x".title(), text | replace(' ', '_')
text.strip(), text.lstrip(' '), text.rstrip(), text.split(), text.split(',', 1), text.split(none, 1), 'aaa'.split('a')
text.startswith(' '), text.endswith(('x', ' ')), text.replace('a', 'bb', 1), '-'.join(words), 'a'.upper()
table | tojson, people | tojson(indent=2), table | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':'))
absent | default('x'), nothing | default('x'), '' | d('x', true), absent | default, 1 | string, '12' | int, 2.7 | int
items | join(', '), people | join('/', attribute='name'), items | first, words | last, 'ab' | list, table | list
items | sort, words | sort(reverse=true), people | sort(attribute='age'), words | unique | list, table | dictsort
items | reverse | list, 'ab' | reverse, table | items | list, table.items() | list, table.keys() | list
table.get('B'), table.get('x'), table.get('x', 1), table.values() | list, table.items is mapping, dict(a=1)
people | map(attribute='pet.kind') | list, words | map('upper') | list, people | map(attribute='x', default=0) | list
people | selectattr('age', 'gt', 2.7) | list, people | rejectattr('pet.kind') | list, nothing | select | list
items | select('odd') | list, items | reject('equalto', 1) | list, 'a' if [] | select else 'b'
range(3) | list, range(5, 0, -2) | list, ('<' + '<' | safe) ~ '', '<' ~ '<' | safe, 6 is divisibleby 3, 1 is in items
strftime_now is defined, strftime_now('%Y') | length, nothing.x is defined, text.x is undefined
"""
KINDS = "defined undefined none string mapping iterable sequence number integer float boolean true false"

TEMPLATES = [
    *("{{ [" + line + "] }}" for line in EXPRESSIONS.strip().splitlines()),
    *(
        "{% for x in [absent, none, 'a', table, items, items | select, 1, 1.5, true, false] %}"
        f"{{{{ x is {kind} }}}}{{{{ x is not {kind} }}}}{{% endfor %}}"
        for kind in KINDS.split()
    ),
    "{% for x in items %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last] }}"
    "{{ loop.length }}{{ loop.previtem }}{{ loop.nextitem }}"
    "{% for y in 'ab' %}{{ loop.index }}{% endfor %}{% endfor %}",
    "{% for x in items if x > 1 %}{{ x }}{{ loop.last }}{% endfor %}{% for x in absent %}a{% else %}b{% endfor %}",
    "{% for key, value in table.items() %}{% if key == 'z' %}{% continue %}{% elif key == 'a' %}{% break %}"
    "{% else %}{{ key }}{% endif %}.{% endfor %}{% set a, b = 1 | string + '2' %}{{ b }}",
    "{% set x = 0 %}{% set kept = namespace(x=0) %}{% for i in items %}{{ x }}{% set x = i %}{{ x }}"
    "{% set kept.x = kept.x + i %}{% endfor %}{{ x }}{{ kept.x }}{{ i }}{% if 1 %}{% set y = 1 %}{% endif %}{{ y }}",
    "{% set seen = namespace(one=false) %}{% for i in items if not seen.one %}{% set seen.one = i == 1 %}{{ i }}"
    "{% endfor %}",
    "{% set top = 1 %}{% macro down(n, mark='!') %}{{ n }}{{ mark }}{{ top }}{{ i }}{{ down(n - 1, mark='?') if n }}"
    "{% endmacro %}{% for i in [2] %}{{ down(i) | length }}{{ down(i) }}{% endfor %}",
    "{% set block %} a{{ 1 }} {% endset %}[{{ block | trim }}]{% generation %}{% set block = 2 %}{% endgeneration %}"
    "{{ block }}{% if 0 %}{{ 1 | wordwrap }}{% endif %} { } {{ '}}' }} {{ {'a': {'b': 1}} }}",
]


def render(templates):
    lines = "".join(json.dumps({"template": template, "variables": VARIABLES}) + "\n" for template in templates)
    done = subprocess.run(
        [BIN / "headroom-tokenize", "--render"], input=lines.encode(), capture_output=True, check=True
    )
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_same_as_jinja(templates):
    for template, result in zip(templates, render(templates), strict=True):
        assert result == {"text": _compile_jinja_template(template).render(VARIABLES)}, template


def test_each_construct_gives_jinjas_text():
    assert_same_as_jinja(TEMPLATES)


def test_white_space_is_controlled_as_in_transformers():
    draw = random.Random(0)

    def piece():
        before, after = draw.choices(["", "-", "+"], k=2)
        tags = [
            f"{{%{before} set a = 1 {after}%}}",
            f"{{{{{before} 1 {after.strip('+')}}}}}",
            f"{{#{before} c {after}#}}",
        ]
        return draw.choice([*tags, "\n", "\n", "\r\n", " ", "\t ", "\u00a0", "x"])

    assert_same_as_jinja(["".join(piece() for _ in range(10)) for _ in range(400)])


DOUBLING = "{% set n = namespace(x=START) %}{% for i in range(999) %}{% set n.x = STEP %}{% endfor %}{{ n.x }}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% include 'other' %}", "'include' is not supported"),
        ("{{ text | wordwrap }}", "the filter 'wordwrap' is not supported"),
        ("{{ text is lower }}", "the test 'lower' is not supported"),
        ("{{ text.zfill(3) }}", "the method 'zfill' is not supported"),
        ("{{ text.__class__.__mro__ }}", "'__class__' is undefined"),
        ("{{ items | join(other=1) }}", "the argument 'other' is not supported"),
        ("{% for i in items %}{{ loop.depth }}{% endfor %}", "'loop.depth' is not supported"),
        ("{{ 1 < 2 < 3 }}", "'<' is not supported"),
        ("{{ 'ß' | upper }}", "changing the case of 'ß'"),
        ("{{ 'a' + absent }}", "'absent' is undefined"),
        ("{{ 1 // 0 }}", "divides by zero"),
        ("{{ 9223372036854775807 + 1 }}", "beyond 64 bits"),
        ("{% if 1 %}", "'endif' is missing"),
        ("{{ 'a }}", "a string is never closed"),
        ("{{ raise_exception('No \x1b[2J') }}", r"the template says: No \x1b[2J"),
        ("{{ " + "(" * 50_000 + "}}", "nested too deeply"),
        ("{{ 1" + "+1" * 50_000 + " }}", "nested too deeply"),
        ("{{ " + "not " * 50_000 + "}}", "nested too deeply"),
        ("{% if 1 %}" * 50_000, "nested too deeply"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "calls macros too deeply"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "takes too many steps"),
        ("{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "takes too many steps"),
        ("{{ 'abc' * 99999999999 }}", "makes too large a value"),
        ("{{ range(99999999999) }}", "makes too long a range"),
        ("{{ items | tojson(indent=99999999999) }}", "makes too large a value"),
        ("{{ ('a' * 99999).replace('a', 'b' * 99999) }}", "makes too large a value"),
        (DOUBLING.replace("START", "'a'").replace("STEP", "n.x + n.x"), "makes too large a value"),
        (DOUBLING.replace("START", "1").replace("STEP", "[n.x, n.x]"), "makes too large a value"),
        (DOUBLING.replace("START", "1").replace("STEP", "[n.x]"), "nests values too deeply"),
        (DOUBLING.replace("START", "1").replace("STEP", "n"), "a namespace inside another value"),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_outside_the_subset_or_never_ends_is_refused_by_name_and_line(template, cause):
    (result,) = render(["one\n{# two #}\n" + template])
    assert result["error"].startswith("template:3: ")
    assert cause in result["error"]


def test_a_damaged_template_is_refused_or_gives_jinjas_text():
    draw = random.Random(0)
    damaged = []
    for template in draw.choices(TEMPLATES, k=3000):
        cut = draw.randrange(len(template))
        donor = draw.choice(TEMPLATES)
        patch = donor[draw.randrange(len(donor)) :][: draw.randrange(3)]
        damaged.append(template[:cut] + patch + template[cut + draw.randrange(3) :])
    accepted = [
        (template, result) for template, result in zip(damaged, render(damaged), strict=True) if "text" in result
    ]
    assert len(accepted) > 300
    compared = 0
    for template, result in accepted[:300]:
        try:
            expected = _compile_jinja_template(template).render(VARIABLES)
        except Exception:  # a template that Jinja cannot run has no text to differ from
            continue
        assert result["text"] == expected, template
        compared += 1
    assert compared > 250
