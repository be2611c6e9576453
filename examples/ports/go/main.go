// Checks token masking against the conformance vectors: go run . ../../../docs/vectors.json
package main

import (
	"encoding/json"
	"fmt"
	"log"
	"os"
	"reflect"
)

type vectors struct {
	Vocab      int64
	MaskID     int64   `json:"mask_id"`
	SpecialIDs []int64 `json:"special_ids"`
	Cases      []struct {
		Name, Recipe, Mode string
		Seed               uint64 `json:"seed,string"`
		Epoch              uint64 `json:"epoch,string"`
		Settings           map[string]any
		Rows               []struct {
			IDs, Inputs, Labels []int64
			MaskKey             *uint64 `json:"mask_key,string"`
		}
	}
}

func (v vectors) masker(settings map[string]any) Masker {
	number := func(name string, fallback float64) float64 {
		if value, given := settings[name].(float64); given {
			return value
		}
		return fallback
	}
	m := Masker{
		Rate:        number("mlm_probability", 0.15),
		MaskShare:   number("mask_replace_prob", 0.8),
		RandomShare: number("random_replace_prob", 0.1),
		MaskID:      v.MaskID,
		Special:     map[int64]bool{},
	}
	for _, id := range v.SpecialIDs {
		m.Special[id] = true
	}
	for id := int64(0); id < v.Vocab; id++ {
		if settings["random_from"] != "regular" || !m.Special[id] {
			m.Pool = append(m.Pool, id)
		}
	}
	return m
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("give the path of vectors.json")
	}
	var v vectors
	text, err := os.ReadFile(os.Args[1])
	if err == nil {
		err = json.Unmarshal(text, &v)
	}
	if err != nil {
		log.Fatal(err)
	}
	agreed := 0
	for _, c := range v.Cases {
		if c.Recipe != "token" {
			continue
		}
		masker, rng := v.masker(c.Settings), NewPCG32(c.Seed)
		for _, row := range c.Rows {
			if c.Mode == "keyed" {
				values := []uint64{c.Seed, c.Epoch}
				for _, id := range row.IDs {
					values = append(values, uint64(id))
				}
				if row.MaskKey != nil {
					values = append(values, *row.MaskKey)
				}
				rng = NewPCG32(Key(values...))
			}
			inputs, labels := masker.Mask(row.IDs, rng)
			if !reflect.DeepEqual(inputs, row.Inputs) || !reflect.DeepEqual(labels, row.Labels) {
				log.Fatalf("%s differs", c.Name)
			}
		}
		agreed++
	}
	fmt.Println(agreed, "cases agree")
}
