"""Drawing sets of options from factors or tables, for pairs, conjoints and rankings."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import chain, islice, product, zip_longest
from math import ceil, prod
from pathlib import Path
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.calls import Level, Params
from panoptes.core.errors import InputError, Problem
from panoptes.core.records import fingerprint
from panoptes.core.specs import OrderSpec, SampleSpec
from panoptes.core.text import choose_from, counted
from panoptes.core.vignettes import Factor, Option, drawn_name, spelling
from panoptes.generation.factors import (
    Axis,
    Point,
    Scope,
    id_order,
    order_labels,
    orders_of,
    token,
    wording_order,
)
from panoptes.generation.space import Exclusion
from panoptes.generation.templates import Ordered, Worded, load_template
from panoptes.study.tables import column_key
from panoptes.study.templates import Template
from panoptes.study.toml import place

Profile = tuple[int, ...]  # an option's point on each axis
OptionSet = tuple[Profile, ...]  # sorted, so that equal sets are equal

_MAX_LISTED_PROFILES = 20_000
_MAX_LISTING_STEPS = 2_000_000
_CONNECTING_TRIES = 6
_TRIES = 200


class Attribute(Struct, frozen=True):
    """The points of one axis that an option may take.

    With `apart`, no two options of a set have the same point, or the same value of any of `groups`.
    """

    points: Sequence[int]
    apart: bool = False
    groups: Sequence[Sequence[Hashable]] = ()  # each has a value for every point of the axis

    def clashes(self, point: int, others: Sequence[int]) -> bool:
        """Return whether `point` may not be in one set with `others`."""
        if self.apart and point in others:
            return True
        return any(group[point] == group[other] for group in self.groups for other in others)


class OptionPool(Struct, frozen=True):
    """The options that sets of `size` can be made of, and the rule for a valid one."""

    attributes: Sequence[Attribute]
    size: int
    is_valid: Callable[[Profile], bool]

    def every_set(self, most: int) -> list[OptionSet] | None:
        """Return all the sets, or `None` if there are more than `most` or too many to count."""
        if prod(len(each.points) for each in self.attributes) > _MAX_LISTED_PROFILES:
            return None
        profiles = list(filter(self.is_valid, product(*(each.points for each in self.attributes))))
        found: list[OptionSet] = []
        partial: list[tuple[OptionSet, int]] = [((), 0)]  # with the next profile to try in it
        for _ in range(_MAX_LISTING_STEPS):
            if not partial or len(found) > most:
                break
            chosen, at = partial.pop()
            if len(chosen) == self.size:
                found.append(chosen)
            elif len(profiles) - at >= self.size - len(chosen):
                partial.append((chosen, at + 1))
                if not self._clashes(profiles[at], chosen):
                    partial.append(((*chosen, profiles[at]), at + 1))
        return None if partial or len(found) > most else found

    def sample(self, seed: str, most: int) -> Iterator[OptionSet]:
        """Yield up to `most` different sets, ordered so that every prefix has balanced levels."""
        random, seen = Random(seed), set[OptionSet]()
        dealer = _Dealer(self, random)
        while len(seen) < most and (dealt := dealer.deal(seen)):
            seen.add(dealt)
            yield dealt
        if len(seen) < most:  # so few are left that dealing does not find them
            rest = [one for one in self.every_set(2 * most + 1000) or () if one not in seen]
            yield from islice(sorted(rest, key=lambda _: random.random()), most - len(seen))

    def _clashes(self, profile: Profile, chosen: OptionSet) -> bool:
        """Return whether an option may not join those already `chosen`."""
        return any(
            attribute.clashes(profile[axis], [other[axis] for other in chosen])
            for axis, attribute in enumerate(self.attributes)
        )


class Links:
    """Which items have been compared, directly or through others, as a union-find."""

    def __init__(self, items: Sequence[int]) -> None:
        self._parents = {item: item for item in items}
        self.groups = len(items)

    def group_of(self, item: int) -> int:
        """Return the item that stands for all those connected with `item`."""
        while (parent := self._parents[item]) != item:
            self._parents[item] = self._parents[parent]  # which halves the path for next time
            item = parent
        return item

    def join(self, items: Sequence[int]) -> None:
        """Record that these items were compared with each other."""
        first, *others = dict.fromkeys(map(self.group_of, items))
        self._parents.update(dict.fromkeys(others, first))
        self.groups -= len(others)


class _Deck:
    """A shuffled deck of an axis's points, refilled so that all are dealt about equally often."""

    def __init__(self, points: Sequence[int], random: Random) -> None:
        self._points, self._random = points, random
        self._cards: list[int] = []
        self._held = Counter[int]()

    def cards(self, attempt: int) -> Iterator[int]:
        """Yield the deck's points from the top, without removing them.

        Each retry, counted by `attempt`, first shuffles more of the top ones.
        """
        if len(self._held) < len(self._points):
            added = self._shuffled([point for point in self._points if self._held[point] < 2])
            self._cards += added
            self._held.update(added)
        depth = 2 ** min(attempt + 1, 30) if attempt else 0
        yield from self._shuffled(self._cards[:depth])
        yield from islice(self._cards, depth, None)

    def take(self, point: int) -> None:
        """Remove a point that has been dealt."""
        self._cards.remove(point)
        self._held[point] -= 1
        if not self._held[point]:
            del self._held[point]

    def _shuffled(self, cards: Sequence[int]) -> list[int]:
        """Return the cards in a random order that is the same in every version of Python."""
        # Of a generator's methods, only `random` is the same in every version of Python.
        return sorted(cards, key=lambda _: self._random.random())


class _Dealer:
    """Deals balanced sets of options from a deck for each attribute.

    Items that stay apart share one deck, and are dealt so as to connect them all. Any other
    attribute has a deck for each place in a set, so that two options have the same level as often
    as they would by chance.
    """

    def __init__(self, pool: OptionPool, random: Random) -> None:
        self._pool = pool
        self._decks = [
            [_Deck(each.points, random)] * pool.size
            if each.apart
            else [_Deck(each.points, random) for _ in range(pool.size)]
            for each in pool.attributes
        ]
        self._links = [Links(each.points) if each.apart else None for each in pool.attributes]

    def deal(self, seen: set[OptionSet]) -> OptionSet | None:
        """Return a valid set that is not among `seen`, or `None` if none turns up."""
        for attempt in range(_TRIES):
            hands = [self._hand(axis, attempt) for axis in range(len(self._decks))]
            profiles = set(zip(*hands, strict=False))
            dealt = tuple(sorted(profiles))
            is_whole = len(profiles) == self._pool.size and all(map(self._pool.is_valid, profiles))
            if is_whole and dealt not in seen:
                for hand, decks, links in zip(hands, self._decks, self._links, strict=True):
                    for point, deck in zip(hand, decks, strict=True):
                        deck.take(point)
                    if links:
                        links.join(hand)
                return dealt
        return None

    def _hand(self, axis: int, attempt: int) -> list[int]:
        """Return a point of one axis for each option of a set, or fewer if too many would clash."""
        attribute, decks, size = self._pool.attributes[axis], self._decks[axis], self._pool.size
        if (links := self._links[axis]) is None:
            return [next(deck.cards(attempt)) for deck in decks]
        hand: list[int] = []
        groups: set[int] = set()
        to_connect = min(links.groups, size) if attempt < _CONNECTING_TRIES else 1
        for card in decks[0].cards(attempt):
            # A card that connects nothing new must leave room for those that do.
            has_room = size - len(hand) > to_connect - len(groups)
            if (has_room or links.group_of(card) not in groups) and not attribute.clashes(
                card, hand
            ):
                hand.append(card)
                groups.add(links.group_of(card))
                if len(hand) == size:
                    break
        return hand


MAX_UNSAMPLED_SETS = 1000
MAX_OPTIONS_SHOWN = 2_000_000  # sets x orders x options
_MAX_STRATA = 1000
_MAX_REMEMBERED = 30_000  # options, with their words
_MAX_SET_TOKEN = 48


class DrawnOrder:
    """An order factor whose options are drawn from some of a family's `axes`."""

    def __init__(self, name: str, spec: OrderSpec, path: Path, axes: Sequence[Axis]) -> None:
        self.name, self._spec, self._path = name, spec, path
        self.where = place(path, "orders", name)
        if not isinstance(spec.options, int | None):
            fix = "Give the number of options that are shown, as in options = 2."
            raise InputError("drawn options are not listed", where=self.where, fix=fix)
        self.size = 2 if spec.options is None else spec.options
        self.labels = order_labels(spec, self.size, path, name)
        self._apart = self._drawn_columns(axes)
        # By their names, so that moving one within `draw` changes no set and no id.
        drawn = (axis for axis in axes if axis.name in self._apart)
        self.axes = sorted(drawn, key=lambda axis: id_order(axis.name))
        self.factors = {factor.name: factor for axis in self.axes for factor in axis.factors}
        self.template, self._wordings = self._template(), wording_order(self.axes)
        self.others = [axis for axis in axes if axis.name not in self._apart]
        own_names = {field for axis in self.axes for field in axis.fields}
        self._uses = frozenset(one for each in self.templates for one in each.names) - own_names
        self._worded: dict[Profile, tuple[Option, Scope]] = {}
        self._pools: list[OptionPool] = []
        self.sets: list[OptionSet] = []
        self.problems: list[Problem] = []

    def _drawn_columns(self, axes: Sequence[Axis]) -> dict[str, list[str]]:
        """Return, by drawn axis, the columns in which the options of a set must all differ."""
        known, drawn = {axis.name: axis for axis in axes}, dict[str, list[str]]()
        for number, entry in enumerate(self._spec.draw):
            name, _, column = entry.partition(".")
            where = place(self._path, "orders", self.name, "draw", number)
            if name not in known:
                cause = f'there is no factor or table "{name}"'
                raise InputError(cause, where=where, fix=choose_from(name, known))
            if column and not known[name].tables:
                raise InputError(f"{name} is no table", where=where, fix=f'Write "{name}".')
            drawn.setdefault(name, []).extend([column_key(column)] if column else [])
        return drawn

    def _template(self) -> Template:
        """Return the template that words one option. By default it prints the only drawn factor."""
        if self._spec.template is not None:
            return load_template(self._spec.template, self._path, "orders", self.name, "template")
        if len(self.axes) > 1 or self.axes[0].tables:
            fix = 'Add the words of one option, as in template = "A {{ job }}, aged {{ age }}".'
            raise InputError('"template" is missing', where=self.where, fix=fix)
        return Template(f"{{{{ {self.axes[0].name} }}}}", self.where)

    @property
    def templates(self) -> list[Template]:
        """The option's template, and the wordings of the factors that are drawn."""
        return [self.template, *(each for axis in self.axes for each in axis.templates)]

    def draw(self, sample: SampleSpec | None, seed: int, exclusions: Sequence[Exclusion]) -> None:
        """Choose the sets of options: all that there are, or a balanced sample.

        Where exclusions tie options to other factors, each group of cells has its own sets.
        """
        pools = self._pools = [self._pool(rules) for rules in self._strata(exclusions)]
        if sample is None:
            listed = [pool.every_set(MAX_UNSAMPLED_SETS) for pool in pools]
            self.sets = list(dict.fromkeys(one for some in listed for one in some or ()))
            if None in listed or len(self.sets) > MAX_UNSAMPLED_SETS:
                cause = f"there are more than {MAX_UNSAMPLED_SETS:,} sets of {self.size} options"
                fix = "Say how many to draw, with `sample = 500` at the top of the file."
                raise InputError(cause, where=self.where, fix=fix)
        else:
            self._require_room(sample.size)
            seed = seed if sample.seed is None else sample.seed
            samples = (pool.sample(f"{seed}:{n}", sample.size) for n, pool in enumerate(pools))
            self.sets = list(
                islice(_without_repeats(chain.from_iterable(zip_longest(*samples))), sample.size)
            )
            self.problems += self._sample_problems(pools, sample.size)
        if not self.sets:
            cause = f"no set of {self.size} different options can be drawn"
            fix = "Lower `options`, add levels or rows, or exclude fewer."
            raise InputError(cause, where=self.where, fix=fix)

    def possible_sets(self, most: int) -> int:
        """Return how many different sets could be drawn, or `most` if there are that many."""
        listed = [pool.every_set(most) for pool in self._pools]
        if None in listed:
            return most
        return min(len({one for some in listed for one in some or ()}), most)

    def _require_room(self, sets: int) -> None:
        """Refuse a sample that would show more than `MAX_OPTIONS_SHOWN` options."""
        levels = len(orders_of(self._spec, self.size, 0, self.where)[0])
        if (shown := sets * levels * self.size) > MAX_OPTIONS_SHOWN:
            sizes = f"{sets:,} sets x {counted(levels, 'order')} x {self.size} options"
            cause = (
                f"this would show {shown:,} options ({sizes}); the limit is {MAX_OPTIONS_SHOWN:,}"
            )
            fix = 'Lower `sample`, or ask each set in fewer orders with kind = "shuffled".'
            raise InputError(cause, where=self.where, fix=fix)

    def _strata(self, exclusions: Sequence[Exclusion]) -> list[list[Exclusion]]:
        """Return each distinct list of exclusions that can apply to the options of one cell.

        Which apply depends on the cell's levels of the factors that are not drawn.
        """
        named = {name for rule in exclusions for name in rule.levels}
        others = {f.name: f.levels for axis in self.others for f in axis.factors if f.name in named}
        if prod(map(len, others.values())) > _MAX_STRATA:
            cause = f"exclusions tie the options to more than {_MAX_STRATA:,} other conditions"
            raise InputError(cause, where=self.where, fix="Group those levels by a column.")
        strata: dict[tuple[int, ...], None] = {}
        for levels in product(*others.values()):
            fixed = dict(zip(others, levels, strict=True))
            is_on = (
                all(fixed[name] in rule.levels[name] for name in rule.levels.keys() & fixed.keys())
                for rule in exclusions
            )
            strata[tuple(number for number, on in enumerate(is_on) if on)] = None
        return [[exclusions[n].limited_to(self.factors) for n in stratum] for stratum in strata]

    def _pool(self, rules: Sequence[Exclusion]) -> OptionPool:
        """Return the options that remain under these exclusions."""
        attributes = []
        for axis in self.axes:
            names = {factor.name for factor in axis.factors}
            own = [rule for rule in rules if rule.levels.keys() <= names]
            points = [
                n for n, p in enumerate(axis.points) if not any(r.matches(p.params) for r in own)
            ]
            groups = [[p.params[column] for p in axis.points] for column in self._apart[axis.name]]
            attributes.append(Attribute(points, bool(axis.tables) or len(self.axes) == 1, groups))

        def is_valid(profile: Profile) -> bool:
            return not (rules and any(rule.matches(self.params(profile)) for rule in rules))

        return OptionPool(attributes, self.size, is_valid)

    def _sample_problems(self, pools: Sequence[OptionPool], wanted: int) -> Iterator[Problem]:
        """Yield a problem if the sample is the whole grid, or cannot connect all the items."""
        where = place(self._path, "sample")
        if 0 < len(self.sets) < wanted:
            cause = f"there are fewer sets ({len(self.sets):,}), so all are asked"
            yield Problem("whole-grid", where, cause, severity="warning")
            return
        for number, axis in enumerate(self.axes):
            for pool in (pool for pool in pools if pool.attributes[number].apart):
                items = pool.attributes[number].points
                links, known = Links(items), set(items)
                for options in self.sets:
                    if known.issuperset(shown := [profile[number] for profile in options]):
                        links.join(shown)
                if links.groups > 1:
                    needed = len(pools) * ceil((len(items) - 1) / (self.size - 1))
                    cause = f"{wanted:,} sets cannot compare all {len(items):,} of {axis.name}"
                    fix = f"Raise it to {max(needed, wanted + 1):,} or more."
                    yield Problem("unconnected", where, cause, fix)
                    break

    def params(self, profile: Profile) -> Params:
        """Return an option's levels, by the bare names of the factors."""
        params: Params = {}
        for axis, index in zip(self.axes, profile, strict=True):
            params |= axis.points[index].params
        return params

    def option_names(self, params: Params) -> dict[str, str]:
        """Return the name of each option of a vignette with these levels, by `ORDER.LABEL`."""
        return {
            f"{self.name}.{label}": ", ".join(
                spelling(params.get(drawn_name(self.name, label, axis.name), ""))
                for axis in self.axes
            )
            for label in self.labels
        }

    def level_counts(self) -> dict[str, dict[Level, int]]:
        """Return how many of the sets' options have each level of each factor."""
        counts = {name: dict.fromkeys(factor.levels, 0) for name, factor in self.factors.items()}
        for profile, times in Counter(chain.from_iterable(self.sets)).items():
            for name, level in self.params(profile).items():
                counts[name][level] += times
        return counts

    def points_showing(self, rule: Exclusion, levels: int) -> frozenset[int]:
        """Return the points of the order's axis at which some option matches `rule`."""
        own = rule.limited_to(self.factors)
        matching = (any(own.matches(self.params(one)) for one in options) for options in self.sets)
        starts = (number * levels for number, matches in enumerate(matching) if matches)
        return frozenset(start + level for start in starts for level in range(levels))

    def axis(self, seed: int) -> Axis:
        """Return the axis that has a point for each set, in each of the order's levels."""
        spec, name = self._spec, self.name
        seed = seed if spec.seed is None else spec.seed
        levels, orders = orders_of(spec, self.size, seed, self.where)
        recorded = [[drawn_name(name, label, one) for one in self.factors] for label in self.labels]
        points = []
        for options in self.sets:
            by_token = {self._token(profile): profile for profile in options}
            # A hash decides the first order, so that no item or level tends to stand first.
            tokens = tuple(sorted(by_token, key=lambda one: fingerprint(one, sorted(by_token))))
            own = _set_token(tokens)
            if spec.kind == "fixed":  # as the table has them, which is how a questionnaire is put
                tokens = tuple(sorted(tokens, key=by_token.__getitem__))
            values = {one: list(self.params(by_token[one]).values()) for one in tokens}
            size = sum(self.axes[n].points[p].size for one in options for n, p in enumerate(one))
            for level, shown in zip(levels, orders(tokens, own), strict=True):
                params: Params = {name: level}
                for names, one in zip(recorded, shown, strict=True):
                    params.update(zip(names, values[one], strict=True))
                word = _Shown(self, level, tuple(by_token[one] for one in shown))
                points.append(Point(f"{own}-{token(name, level)}", params, {}, {name: word}, size))
        fields = {name: (*self.labels, "level")}
        factor = Factor(name, levels, "order")
        return Axis(name, self.where, (factor,), points, fields, (), {name: self._uses})

    def _token(self, profile: Profile) -> str:
        """Return an option's part of a vignette's id."""
        return "-".join(axis.points[n].token for axis, n in zip(self.axes, profile, strict=True))

    def option(self, label: str, profile: Profile, scope: Scope, rows: str) -> tuple[Option, Scope]:
        """Return one rendered `Option`, and the template variables that its levels give.

        An option whose words depend on its own levels alone is rendered once, and cached.
        """
        option, values = self._worded.get(profile) or self._word(profile, scope, rows)
        if not self._uses and len(self._worded) < _MAX_REMEMBERED:
            self._worded[profile] = option, values
        return replace(option, label=label), values

    def _word(self, profile: Profile, scope: Scope, rows: str) -> tuple[Option, Scope]:
        """Render one option, and return it with the values that its levels give templates."""
        points = [axis.points[index] for axis, index in zip(self.axes, profile, strict=True)]
        scope = scope | {name: value for point in points for name, value in point.values.items()}
        for number, name in self._wordings:
            if word := points[number].wordings.get(name):
                scope[name] = word(scope, rows)
        values = {name: scope[name] for axis in self.axes for name in axis.fields}
        params = self.params(profile)
        name = ", ".join(spelling(params[axis.name]) for axis in self.axes)
        return Option("", name, self.template.render(scope), params, _words(values)), values


class _Shown(Struct, frozen=True, gc=False):
    """A renderer of one set of options in one order, called with the rest of its cell."""

    order: DrawnOrder
    level: str
    profiles: tuple[Profile, ...]

    def __call__(self, scope: Scope, rows: str) -> Ordered:
        pairs = zip(self.order.labels, self.profiles, strict=True)
        options, values = zip(
            *(self.order.option(*pair, scope, rows) for pair in pairs), strict=True
        )
        return Ordered(self.level, options, self.order.labels, values)


def _words(values: Mapping[str, object]) -> dict[str, str]:
    """Return the text of each of an option's variables, and of their fields, by name."""
    words = {
        name: value if isinstance(value, str) else str(value) for name, value in values.items()
    }
    for name, value in values.items():
        if not isinstance(value, Worded):
            continue
        for field, text in value.fields.items():
            words[f"{name}.{field}"] = str(text)
            if field == name or field not in words:
                words[field] = str(text)
    return {name: "".join(text) for name, text in words.items()}


def _set_token(tokens: Sequence[str]) -> str:
    """Return a set's part of a vignette's id: its options' tokens, or a hash if they are long."""
    whole = "-".join(tokens)
    return whole if len(whole) <= _MAX_SET_TOKEN else f"set~{fingerprint(whole)[:16]}"


def _without_repeats(sets: Iterator[OptionSet | None]) -> Iterator[OptionSet]:
    """Yield each set once, in order, skipping any `None`."""
    seen: set[OptionSet] = set()
    for options in sets:
        if options and options not in seen:
            seen.add(options)
            yield options
