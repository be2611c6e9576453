from hf_pcgmlm import score_pairs


def test_the_header_of_a_file_of_pairs_may_be_in_any_letter_case(model_dir, tmp_path):
    found = []
    for spell in (str.lower, str.upper, str.title):
        header = spell("sentence_good,sentence_bad,linguistics_term")
        (tmp_path / "pairs.csv").write_text(f"{header}\nw5 w6,w6 w5,a\nw6 w5,w5 w6,a\nw7,w7,b\n")
        found.append(score_pairs(model_dir, tmp_path / "pairs.csv"))
    groups = {"a": {"pairs": 2, "accuracy": 0.5}, "b": {"pairs": 1, "accuracy": 0.0}}
    assert found == [{"pairs": 3, "accuracy": 1 / 3, "groups": groups, "skipped": {}}] * 3
