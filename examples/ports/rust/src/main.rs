//! Checks token masking against the conformance vectors: cargo run -- ../../../docs/vectors.json

use pcgmlm::{generator, keyed, Masker};
use serde_json::{from_value, Value};
use std::error::Error;

fn word(value: &Value) -> Option<u64> {
    value.as_str()?.parse().ok()
}

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).ok_or("give the path of vectors.json")?;
    let vectors: Value = serde_json::from_slice(&std::fs::read(path)?)?;
    let special: Vec<i64> = from_value(vectors["special_ids"].clone())?;
    let vocab = vectors["vocab"].as_i64().ok_or("no vocab")?;
    let cases = vectors["cases"].as_array().ok_or("no cases")?;
    let mut agreed = 0;
    for case in cases.iter().filter(|case| case["recipe"] == "token") {
        let settings = &case["settings"];
        let regular = settings["random_from"] == "regular";
        let masker = Masker {
            rate: settings["mlm_probability"].as_f64().unwrap_or(0.15),
            mask_share: settings["mask_replace_prob"].as_f64().unwrap_or(0.8),
            random_share: settings["random_replace_prob"].as_f64().unwrap_or(0.1),
            mask_id: vectors["mask_id"].as_i64().ok_or("no mask_id")?,
            special: special.clone(),
            pool: (0..vocab).filter(|id| !(regular && special.contains(id))).collect(),
        };
        let (seed, epoch) = word(&case["seed"]).zip(word(&case["epoch"])).ok_or("no seed or epoch")?;
        let mut rng = generator(seed);
        for row in case["rows"].as_array().ok_or("no rows")? {
            let column = |name: &str| from_value::<Vec<i64>>(row[name].clone());
            let ids = column("ids")?;
            if case["mode"] == "keyed" {
                rng = keyed(seed, epoch, &ids, word(&row["mask_key"]));
            }
            if masker.mask(&ids, &mut rng) != (column("inputs")?, column("labels")?) {
                return Err(format!("{} differs", case["name"]).into());
            }
        }
        agreed += 1;
    }
    println!("{agreed} cases agree");
    Ok(())
}
