"""An assignment in a run-time loop or branch is refused at its line if it would be lost, and allowed if not."""

import inspect
from types import SimpleNamespace

import pytest

from tilewright import lang
from tilewright.targets import H100


def a_pointer_that_advances(p, t):
    for _ in lang.loop(0, 4):
        lang.store(p, t)
        p += 128  # refused


def a_plain_assignment(p, t):
    for _ in lang.loop(0, 4):
        lang.store(p, t)
        p = p + 128  # refused


def a_python_number(p, t):
    offset = 0
    for _ in lang.loop(0, 4):
        lang.store(p + offset, t)
        offset += 128  # refused


def a_sum_that_is_read_afterwards(p, t):
    total = 0
    for index in lang.loop(0, 4):
        total += index  # refused
    lang.store(p, total)


def an_outer_value_in_a_branch(p, t):
    best, other = t, t * 2
    with lang.when(t > 3):
        best = other  # refused
    lang.store(p, best)


def a_number_from_each_side(p, t):
    with lang.when(t > 3):
        sign = 1
    with lang.otherwise():
        sign = -1  # refused
    lang.store(p, t * sign)


def a_variable_that_is_rebound(p, t):
    total = lang.Variable("total", 0)
    for _ in lang.loop(0, 4):
        total = total + t  # refused
        lang.store(p, total)


def buffers_that_swap(p, t):
    front, back = (lang.SharedArray(name, lang.i32, 32) for name in ("front", "back"))
    for _ in lang.loop(0, 4):
        front.store(t, t)
        front, back = back, front  # refused


def an_item_of_a_list(p, t):
    pointers = [p, p + 64]
    for _ in lang.loop(0, 4):
        lang.store(pointers[1], t)
        pointers[1] += 128  # refused


def an_attribute(p, t):
    cursor = SimpleNamespace(address=p)
    for _ in lang.loop(0, 4):
        lang.store(cursor.address, t)
        cursor.address += 128  # refused


def a_helpers_nonlocal(p, t):
    def emit():
        nonlocal p
        lang.store(p, t)
        p += 128  # refused

    for _ in lang.loop(0, 4):
        emit()


def a_loop_inside_a_generator(p, t):
    def evens():
        for index in lang.loop(0, 4):
            yield index * 2

    for each in evens():
        lang.store(p, each)
        p += 128  # refused


def names_that_are_used_again(p, t):
    address = p
    for step in range(2):
        for index in lang.loop(0, 4):
            address = p + index.to(lang.i64)
            address += 4
            for k in range(3):
                lang.store(address, sum(t * k * each for each in range(step + 1)))
        with lang.when(t > 0):
            k, address = step, p + 8
            lang.store(address + k, t)


def scratch_lists(p, t):
    scratch, made = [None] * 2, []
    for _ in range(2):
        for index in lang.loop(0, 4):
            scratch[0], scratch[1] = index + 1, index + 2
            made.append(index)
            lang.store(p, scratch[0] * scratch[1])


def variables(p, t):
    address, totals = lang.Variable("address", p), [lang.Variable("total", 0)]
    for _ in lang.loop(0, 4):
        totals[0] += t
        lang.store(address, totals[0])
        address += 128


def traced(body):
    def kernel(chip):
        lang.grid(1, 32)
        body(lang.pointer("p"), lang.thread_index())

    return lang.trace(kernel, H100)


BODIES = [each for each in globals().values() if inspect.isfunction(each) and each is not traced]


@pytest.mark.parametrize("body", BODIES)
def test_an_assignment_is_carried_or_refused(body):
    refused = [line.strip() for line in inspect.getsourcelines(body)[0] if line.endswith("# refused\n")]
    if not refused:
        assert traced(body).body
        return
    with pytest.raises(TypeError, match="is assigned in a run-time") as caught:
        traced(body)
    assert str(caught.value).endswith(*refused)
