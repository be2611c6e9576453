//! Token masking on `rand_pcg`'s PCG32, which owes nothing to this project.

use rand_core::RngCore;
use rand_pcg::Pcg32;

pub fn generator(seed: u64) -> Pcg32 {
    Pcg32::new(seed, 54)
}

fn uniform(rng: &mut Pcg32) -> f64 {
    let high = u64::from(rng.next_u32() >> 5);
    let low = u64::from(rng.next_u32() >> 6);
    (high << 26 | low) as f64 / (1u64 << 53) as f64
}

fn below(rng: &mut Pcg32, n: u32) -> u32 {
    loop {
        let r = rng.next_u32();
        if r >= n.wrapping_neg() % n {
            return r % n;
        }
    }
}

fn absorb(h: u64, x: u64) -> u64 {
    let z = (h ^ x).wrapping_add(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ z >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ z >> 31
}

/// A sequence's own generator in keyed mode. `ids` holds no padding.
pub fn keyed(seed: u64, epoch: u64, ids: &[i64], mask_key: Option<u64>) -> Pcg32 {
    let values = [seed, epoch].into_iter().chain(ids.iter().map(|&id| id as u64));
    generator(values.chain(mask_key).fold(0, absorb))
}

pub struct Masker {
    pub rate: f64,
    pub mask_share: f64,
    pub random_share: f64,
    pub mask_id: i64,
    pub special: Vec<i64>,
    /// The ids for random replacement, ascending.
    pub pool: Vec<i64>,
}

impl Masker {
    /// The model's inputs, and the labels.
    pub fn mask(&self, ids: &[i64], rng: &mut Pcg32) -> (Vec<i64>, Vec<i64>) {
        let fate = |&id: &i64| {
            if self.special.contains(&id) || uniform(rng) >= self.rate {
                return (id, -100);
            }
            match uniform(rng) {
                a if a < self.mask_share => (self.mask_id, id),
                a if a < self.mask_share + self.random_share => {
                    (self.pool[below(rng, self.pool.len() as u32) as usize], id)
                }
                _ => (id, id),
            }
        };
        ids.iter().map(fate).unzip()
    }
}
