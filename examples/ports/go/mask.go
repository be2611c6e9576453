package main

import "math/bits"

// PCG32 is PCG-XSH-RR with 64 bits of state.
type PCG32 struct{ state, inc uint64 }

// NewPCG32 seeds a generator on the default sequence, 54.
func NewPCG32(seed uint64) *PCG32 {
	rng := &PCG32{inc: 54<<1 | 1}
	rng.next()
	rng.state += seed
	rng.next()
	return rng
}

func (rng *PCG32) next() uint32 {
	old := rng.state
	rng.state = old*6364136223846793005 + rng.inc
	return bits.RotateLeft32(uint32((old>>18^old)>>27), -int(old>>59))
}

func (rng *PCG32) uniform() float64 {
	high := uint64(rng.next() >> 5)
	low := uint64(rng.next() >> 6)
	return float64(high<<26|low) / (1 << 53)
}

func (rng *PCG32) below(n uint32) uint32 {
	for {
		if r := rng.next(); r >= -n%n {
			return r % n
		}
	}
}

// Key hashes the seed, the epoch, a sequence's ids and its optional mask key into that sequence's seed.
func Key(values ...uint64) (h uint64) {
	for _, value := range values {
		h = (h ^ value) + 0x9E3779B97F4A7C15
		h = (h ^ h>>30) * 0xBF58476D1CE4E5B9
		h = (h ^ h>>27) * 0x94D049BB133111EB
		h ^= h >> 31
	}
	return h
}

// Masker holds the settings of token masking.
type Masker struct {
	Rate, MaskShare, RandomShare float64
	MaskID                       int64
	Special                      map[int64]bool
	Pool                         []int64 // the ids for random replacement, ascending
}

// Mask returns the model's inputs, and the labels.
func (m Masker) Mask(ids []int64, rng *PCG32) (inputs, labels []int64) {
	for _, id := range ids {
		shown, label := id, int64(-100)
		if !m.Special[id] && rng.uniform() < m.Rate {
			label = id
			if a := rng.uniform(); a < m.MaskShare {
				shown = m.MaskID
			} else if a < m.MaskShare+m.RandomShare {
				shown = m.Pool[rng.below(uint32(len(m.Pool)))]
			}
		}
		inputs, labels = append(inputs, shown), append(labels, label)
	}
	return inputs, labels
}
