"""What a column's name suggests: a role in the log, or a reason not to be a feature."""

import re

_PERSON = (
    "user|customer|cust|client|visitor|member|account|subject|subscriber|player|patient|participant|person|contact"
    "|recipient|shopper|buyer|student|respondent|voter|lead|guest|cookie|anonymous"
)
_ID = r"(_?(id|uuid|key|no|nr|num|number|hash))"
_FLAG = r"(is_|has_|did_)?"

# For each role, patterns for a column's whole name in snake case, the likeliest first.
NAME_PATTERNS = {
    "propensity": (
        r"(log_?)?(propensity|pscore)(_score)?",
        r"((action|arm|item|choice|chosen|selection|logging|logged|log|treatment|assignment)_)?"
        r"(propensity|prob|probability|density|pdf(_value)?)",
        r"(log_?)?p",
    ),
    # As likely a model's score, so the draws must bear it out.
    "probability": (r".+_(propensity|prob|probability|density|pdf(_value)?)",),
    "propensities": (r"(slot_)?(propensit(y|ies)|pscores?)(_scores?)?", r"(slot_)?(probs?|probabilit(y|ies)|ps?)"),
    "page": (r"slate|ranking|items|item_ids|shown|page|actions?",),
    "amount": (r"(.+_)?(price|bid|dose|dosage|discount)",),
    "position": (r"(item_|slot_)?(position|pos)|slot(_id|_index)?",),
    "action": (
        r"((chosen|logged|selected)_)?(action|arm)(_id)?",
        r"(chosen_)?item(_id)?|chosen|choice|decision|treatment|variant|variation",
        r"(.+_)?(treat(ed|ment)?|trt|arm|variant|variation|assign(ed|ment)|condition|intervention)"
        r"(_(group|id|key|flag|flg|ind|name))?",
    ),
    # Names that an experiment's arms often have, but other columns too.
    "arms": (
        r"(.+_)?(segment|group|grp|cell|bucket|offer|campaign|promo(tion)?|version|message|email|test|experiment"
        r"|creative|coupon|mailing)(_(id|name|type|flag|flg))?|[wtz]",
    ),
    "reward": (
        r"rewards?",
        _FLAG + r"(click|clicked|clicks|conversion|convert(ed)?|purchase|purchased|revenue|correct)(_fla?g)?",
        _FLAG + r"(bought|responded|response|outcome|success|voted|ordered|booked|signed_up|redeemed|target)(_fla?g)?",
    ),
    "loss": (r"loss(es)?", r"cost|regret|error"),
    "id": (
        r"id|uuid|guid",
        rf"(event|impression|request|decision|row|record|auction){_ID}?",
        r".+_(id|uuid|guid|key|no|nr|number)",
    ),
    "unit": (
        r"unit(_id)?|uid",
        rf"({_PERSON}){_ID}?|(.+_)?({_PERSON})(_.+)?_(id|uuid|key)",
        rf"(session|visit){_ID}?|(page|slate|device)_id",
        rf"(cluster|household|hh|family|village|school){_ID}?",
    ),
    "logger": (
        r"logger(_(id|name|version))?|(logging|behaviou?r)_policy(_(id|name|version))?|policy",
        r"(policy|model|bandit|ranker|algo(rithm)?)_(version|uri|id|name)|algo(rithm)?",
    ),
    "other_version": (r"(.+_)?(app|os|browser|client|sdk|firmware)(_.+)?",),
    "time": (
        r"timestamp|time|ts|datetime|date_time",
        r"(event|decision|decided|sent|send|assign(ed|ment)|shown|impression|request|logged)_(at|time|timestamp|ts)",
        r".+_(at|time|timestamp|ts|datetime)",
        r"date|day|dt|ds",
    ),
    # A date in a person's life, or of an outcome, and not of the decision.
    "other_time": (
        r"(.+_)?(birth|dob|born|sign_?up|signed|regist|join|first|last|prev|since|open|click|purchas|order|conver"
        r"|redeem|expir|churn|cancel|updated).*",
    ),
    "outcome_time": (r"(click|purchas|order|conver|redeem|paid|book)[a-z]*_(at|on|time|timestamp|ts|date)",),
    "start": (r"(.+_)?(from|start|since|as_of|effective|updated|snapshot)(_.+)?",),
    "weight": (r"(sample|row)_weight",),
    "offered": (r"candidates|eligible(_actions)?|(available|allowed)_actions",),
    "block": (
        r"((user|customer|home|study|test)_)?(strat(um|a)|block|site|cent(er|re)|cohort|country|region|market|city)"
        r"(_(id|name|no|code))?",
    ),
    "category": (r".*(_id|_code)|position|slot|zip|post_?code|sku",),
    "thing": (r"(.+_)?(product|item|sku|article|content|page|url|ad|query|zip|post(al)?_?code|code|make|model)(_.+)?",),
    "personal": (r"(.+_)?(name|surname|e?_?mail|address|phone|mobile|ip)(_(address|number))?",),
    "unnamed": (r"_?c\d+|unnamed_\d+|index(_level_\d+)?|row_?(n|no|num|number|names?)",),
    "fold": (r"(data_|cv_|train_test_)?(split|k?fold)|(is_|in_)(train|test|valid)(ing|ation)?(_set)?|train",),
    "after": (
        r".*(label|outcome|feedback|reward).*|p_.+|.+_p|actions|.*(propensities|probabilities|probs)",
        r"(.+_)?(new|old|target|policy|eval(uation)?|logger|candidate)_(.+_)?(prob|probability|propensity)",
    ),
    "result": (
        _FLAG + r"(visit(ed)?|spend|spent|sales|profit|open(ed)?|exposure|exposed|unsubscribed?|churn(ed)?|y)"
        r"|(post|after)_.+|.+_(post|after)",
    ),
}
PAST = re.compile(r"pre|prev|previous|prior|last|past|before|baseline|base|lag\d*|hist|history|historical|lifetime")
HORIZON = re.compile(r"[dwmh]?\d+[dwmh]?|days?|weeks?|months?|hours?|next|within")
YEAR = re.compile(r"(19|20)\d\d|0\d")
EMPTY_WORDS = {"is", "has", "did", "was", "flag", "flg", "ind", "n", "num", "user", "customer"}


def snake_case(name: str) -> str:
    """Return a column's name in lower case, with one underscore between its words."""
    with_breaks = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[\W_]+", "_", with_breaks.lower()).strip("_")


def is_named_like(name: str, *roles: str) -> bool:
    """Return whether a name fits any pattern of these roles."""
    return any(re.fullmatch(pattern, snake_case(name)) for role in roles for pattern in NAME_PATTERNS[role])


def is_sibling(name: str, outcome: str, are_flags: bool) -> bool:
    """Return whether a name looks like another measure of an outcome, as `retention_1` does beside `retention_7`.

    If both columns `are_flags`, one shared word is enough. A name that marks the past, such as `revenue_before`, or
    `vote_2004` beside `vote_2006`, is no sibling.
    """
    words, outcome_words = _words(name), _words(outcome)
    own_words = [word for word in words if word not in outcome_words]
    years = [int(word) for word in outcome_words if YEAR.fullmatch(word)]
    for word in own_words:
        if PAST.fullmatch(word) or (years and YEAR.fullmatch(word) and int(word) < max(years)):
            return False
    stem, outcome_stem = _stem(words), _stem(outcome_words)
    return bool(stem & outcome_stem) and (are_flags or stem == outcome_stem)


def _words(name: str) -> list[str]:
    """Return a name's words, with digits parted from a word of several letters, as in `day7`."""
    return re.sub(r"(?<=[a-z]{2})(?=\d)", "_", snake_case(name)).split("_")


def _stem(words: list[str]) -> set[str]:
    """Return the words that say what was measured, and not for how long."""
    return {word.removesuffix("s") for word in words if not HORIZON.fullmatch(word) and word not in EMPTY_WORDS}
