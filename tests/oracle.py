"""docs/masking.md as plain loops over Python integers. It shares no code with the package."""

import math

M64 = 2**64 - 1
G = 0x9E3779B97F4A7C15


class Pcg:
    def __init__(self, seed, seq=54):
        self.inc, self.state = (seq << 1 | 1) & M64, 0
        self.next_u32()
        self.state = (self.state + seed) & M64
        self.next_u32()

    def next_u32(self):
        old = self.state
        self.state = (old * 6364136223846793005 + self.inc) & M64
        bits, turn = (((old >> 18) ^ old) >> 27) & 0xFFFFFFFF, old >> 59
        return (bits >> turn | bits << (32 - turn)) & 0xFFFFFFFF

    def uniform(self):
        return ((self.next_u32() >> 5) * 2**26 + (self.next_u32() >> 6)) / 2**53

    def below(self, n):
        while (r := self.next_u32()) < (2**32 - n) % n:
            pass
        return r % n

    def normal_pair(self):
        radius, angle = math.sqrt(-2 * math.log(1 - self.uniform())), 2 * math.pi * self.uniform()
        return radius * math.cos(angle), radius * math.sin(angle)


def mix64(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & M64
    z = (z ^ z >> 27) * 0x94D049BB133111EB & M64
    return z ^ z >> 31


def key(*values):
    h = 0
    for value in values:
        h = mix64(((h ^ value & M64) + G) & M64)
    return h


def units_of(special, words):
    units = []
    for t, is_special in enumerate(special):
        if is_special:
            continue
        if words and units and units[-1][-1] == t - 1 and words[t] is not None and words[t] == words[t - 1]:
            units[-1].append(t)
        else:
            units.append([t])
    return units


WEIGHTS = [4 ** (k - 1) * 5 ** (10 - k) for k in range(1, 11)]


def span_lengths(rng, p, words):
    lengths, budget = [], p * words
    while budget > 0:
        free = words - sum(lengths)
        if budget < 10:
            reach = 0.0
            for k, weight in enumerate(WEIGHTS, 1):
                reach += weight * max(budget, min(k, free))
            if rng.uniform() * reach >= budget * sum(WEIGHTS):
                break
        ticket = rng.below(sum(WEIGHTS))
        lengths.append(min(free, next(k for k in range(1, 11) if ticket < sum(WEIGHTS[:k]))))
        budget -= lengths[-1]
    return lengths


def select_spans(rng, p, units):
    lengths = span_lengths(rng, p, len(units))
    if not lengths:
        return
    gap = int(len(units) - sum(lengths) >= len(lengths))
    slots, word = len(lengths) * (1 - gap) + len(units) - sum(lengths), rng.below(len(units))
    while lengths:
        if rng.below(slots) < len(lengths):
            length = lengths.pop(0)
            yield [t for k in range(length) for t in units[(word + k) % len(units)]]
            word += length + gap
        else:
            word += 1
        slots -= 1


def select_counted(rng, p, units, exact, cap):
    candidates = list(units) if exact else [unit for unit in units if rng.uniform() < p]
    tokens = sum(map(len, candidates))
    budget, taken = min(max(1, round(p * tokens)) if exact else tokens, cap or math.inf), []
    for i in range(len(candidates)):
        if budget == 0:
            break
        j = i + rng.below(len(candidates) - i)
        candidates[i], candidates[j] = candidates[j], candidates[i]
        if len(candidates[i]) <= budget:
            budget -= len(candidates[i])
            taken.append(candidates[i])
    return sorted(taken)


def mask_row(ids, special_ids, rng, mask_id, vocab, words=None, **recipe):
    """`recipe` holds the collator's arguments; `words` numbers each position's word."""
    p, mask_share = recipe.get("mlm_probability", 0.15), recipe.get("mask_replace_prob", 0.8)
    by_word = recipe.get("whole_word_mask") or recipe.get("span_mask")
    units = units_of([i in special_ids for i in ids], words if by_word else None)
    if recipe.get("span_mask"):
        selections = select_spans(rng, p, units)
    elif recipe.get("exact_count") or recipe.get("max_predictions"):
        selections = select_counted(rng, p, units, recipe.get("exact_count"), recipe.get("max_predictions"))
    else:
        selections = (unit for unit in units if rng.uniform() < p)
    pool = [i for i in range(vocab) if i not in special_ids] if recipe.get("random_from") == "regular" else range(vocab)
    shown, labels = list(ids), [-100] * len(ids)
    for positions in selections:
        a = rng.uniform()
        for t in positions:
            labels[t] = ids[t]
            if a < mask_share:
                shown[t] = mask_id
            elif a < mask_share + recipe.get("random_replace_prob", 0.1):
                shown[t] = pool[rng.below(len(pool))]
    return shown, labels


def partition(rng, total, parts):
    cuts = []
    for place in range(1, total):
        if rng.below(total - place) < parts - 1 - len(cuts):
            cuts.append(place)
    return [b - a for a, b in zip([0, *cuts], [*cuts, total], strict=True)]


def corrupt_row(ids, special_ids, rng, sentinels, eos_id, noise_density=0.15, mean_noise_span_length=3.0):
    eligible = [t for t, i in enumerate(ids) if i not in special_ids]
    n, selected = len(eligible), set()
    if n >= 2:
        noise = min(max(round(n * noise_density), 1), n - 1)
        spans = min(max(round(noise / mean_noise_span_length), 1), n - noise)
        noisy, clean = partition(rng, noise, spans), partition(rng, n - noise, spans)
        flags = [flag for a, b in zip(clean, noisy, strict=True) for flag in [False] * a + [True] * b]
        selected = {t for t, flag in zip(eligible, flags, strict=True) if flag}
    inputs, targets, unused = [], [], list(sentinels)
    for t, i in enumerate(ids):
        if t in selected and t - 1 not in selected:
            inputs.append(unused[0])
            targets.append(unused.pop(0))
        (targets if t in selected else inputs).append(i)
    return inputs, [*targets, eos_id]
