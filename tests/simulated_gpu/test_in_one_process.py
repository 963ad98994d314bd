from pathlib import Path


def test_the_card_and_what_the_check_does_on_it(on_card):
    file = Path(__file__).with_name("on_the_card.py")
    outcome = on_card(None, str(file), "-p", "no:cacheprovider")
    assert outcome.ret == 0
    assert outcome.parseoutcomes()["passed"] >= 9
