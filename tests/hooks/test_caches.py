"""A library's cached answers about its GPU are as they were, after a fake one has come and gone."""

import functools

import pytest

from fkverify.hooks.caches import CachedAnswers


@pytest.fixture(params=[None, 2, 128])
def library(request):
    class Library:
        answer = "no GPU"

        @staticmethod
        @functools.lru_cache(request.param)
        def ask(question):
            return {question: Library.answer}

    return Library


def test_earlier_answers_stay_and_fake_ones_go(library):
    library.ask("at import")
    before, library.answer = CachedAnswers(), "fake"
    assert (library.ask("at import"), library.ask("later")) == ({"at import": "no GPU"}, {"later": "fake"})
    before.restore()
    library.answer = "real"
    assert (library.ask("at import"), library.ask("later")) == ({"at import": "no GPU"}, {"later": "real"})
    assert [library.ask(number) for number in range(300)] == [{number: "real"} for number in range(300)]


def test_a_cache_that_was_empty_is_emptied(library):
    before, library.answer = CachedAnswers(), "fake"
    library.ask("later")
    before.restore()
    assert library.ask.cache_info().currsize == 0


def test_hidden_answers_come_back_if_the_cache_has_no_limit(library):
    library.ask("at import")
    before, library.answer = CachedAnswers(), "fake"
    before.hide()
    assert library.ask("at import") == {"at import": "fake"}
    before.restore()
    library.answer = "real"
    is_unlimited = library.ask.cache_info().maxsize is None
    assert library.ask("at import") == {"at import": "no GPU" if is_unlimited else "real"}
