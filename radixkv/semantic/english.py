"""The word lists behind the guards."""

from spellchecker import SpellChecker

DICTIONARY = SpellChecker(language="en")


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _classes(text: str) -> dict[str, int]:
    """Each word's group, where groups are parted by `|`."""
    return {word: index for index, group in enumerate(text.split("|")) for word in group.split()}


NEGATIONS = _words(
    "no not never none nothing nobody nowhere neither nor without except non another avoid stop"
)
# Other languages negate with these, and the dictionary takes them for English.
FALSE_FRIENDS = _words("con ez la lam mai mat ne ni nu pas sans sem sin")

NUMBERS = {
    word: str(value)
    for value, word in enumerate(
        "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
    )
} | {
    word: word
    for word in _words("""
        thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy
        eighty ninety hundred thousand million billion trillion dozen half quarter twice double triple
        first second third fourth fifth sixth seventh eighth ninth tenth ii iii iv vi vii viii ix
    """)
}

# Two questions that each use one of these, and never from the same group, ask different things.
QUESTION_WORDS = _classes("why | when | where | who whom whose | how")
TENSES = _classes("was were did had | is are am does do | will")
PERSONS = _classes("my mine our | your yours | he him his | she her hers | their theirs")

YES_OR_NO = _words("is are am was were do does did has have should will")

# Words that give the next one its role, as in "from London".
ROLES = _classes("from | to into onto | than | before | after | by | in inside | of | on | for | per | over")

# These may come and go without changing what is asked.
FILLERS = _words("""
    a an the this that these those it its there some any i me my we us our you your
    is are am was were be been being do does did doing done have has had having
    can could will would shall should may might
    what which who whom whose when where why how
    of to into onto in on at by for from with about as and if so than then
    please kindly hi hello hey thanks thank just really actually exactly
    tell explain give show know want need like help possible able way ways steps use using
""")

# Words that exclude one another. Prefixes, as in "install" and "uninstall", are handled by rule.
OPPOSITES = [
    _classes(line)
    for line in """
        on enable activate | off disable deactivate
        in inside | out outside
        up increase rise raise grow gain | down decrease fall drop reduce lower shrink lose
        more most high higher highest max maximum | less least fewer low lower lowest min minimum
        above over | below under
        big bigger biggest large larger largest | small smaller smallest
        long longer longest tall tallest | short shorter shortest
        fast faster fastest quick | slow slower slowest
        good better best | bad worse worst
        cheap cheaper cheapest | expensive
        hot hotter hottest warm heat | cold colder coldest cool
        old older oldest | new newer newest young younger youngest
        before earlier earliest early previous last | after later latest late next
        start begin open | end finish close
        add create insert | remove delete
        allow accept approve permit | block deny reject ban forbid
        buy | sell
        send | receive
        push | pull
        read | write
        win won winner | lose lost loser
        borrow | lend
        deposit | withdraw
        arrive arrival | depart departure leave
        safe | dangerous
        public | private
        true | false
        positive | negative
        pros advantage benefit | cons disadvantage risk drawback
        difference | similarity
        left | right
        north | south
        east | west
        even | odd
        male man men boy | female woman women girl
        ascending | descending
        compulsory mandatory required | optional
        adult | child children kid | baby infant
        weekday | weekend
        yesterday | today tonight | tomorrow
        morning | afternoon | evening | night
        spring | summer | autumn | winter
        minute | hour hourly | day daily | week weekly | month monthly | year yearly annual
        monday | tuesday | wednesday | thursday | friday | saturday | sunday
        january|february|march|april|may|june|july|august|september|october|november|december
        and both | or either
    """.strip().splitlines()
]

PREFIXES = _words("un in im il ir non dis de anti mis re en ex up down over under hyper hypo pre post")
