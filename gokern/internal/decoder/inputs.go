package decoder

import (
	"slices"
	"unsafe"

	"gokern/gokern/internal/ops/decoding"
	"gokern/gokern/internal/program"
)

// follows reports whether the kernel that ended an earlier step has left this one's inputs on the device.
func (t *step) follows(before *step) bool {
	return before != nil && !t.newPages && before.rows == int64(len(before.parts)) &&
		slices.EqualFunc(before.parts, t.parts, func(a, b part) bool { return a.sequence == b.sequence && a.last })
}

func fill(a array, value int32) []int32 {
	values := program.Values[int32](a)
	for i := range values {
		values[i] = value
	}
	return values
}

// write sets a step's inputs in host memory. Padding is sequences of length 0, and rows that end at 0.
func (in inputs) write(t *step, m mode, turn int32) {
	clear(unsafe.Slice((*byte)(in.start.Pointer()), in.end-in.start))
	ints, floats := program.Values[int32], program.Values[float64]
	tokens, ends, owners, offsets := ints(in.tokens), ints(in.ends), ints(in.owners), fill(in.offsets, int32(t.rows))
	slots, stops := fill(in.slots, -1), fill(in.stops, -1)
	fill(in.turns, turn)
	var row int32
	for i, p := range t.parts {
		if offsets != nil {
			offsets[i] = row
		}
		for position := p.first; position < p.end; position, row = position+1, row+1 {
			if tokens[row], ends[row] = -1-p.slot, int32(position+1); position < int64(len(p.tokens)) {
				tokens[row] = p.tokens[position]
			}
			if owners != nil {
				owners[row] = int32(i)
			}
			if m == score {
				slots[row] = int32(position)
			}
		}
		if in.picks.Present() {
			ints(in.picks)[i] = row - 1
		}
		width := int(in.table.Shape[1])
		copy(ints(in.table)[i*width:][:width], p.pages)
		switch ints(in.lengths)[i] = int32(p.end); {
		case p.last && m == stepwise:
			slots[i] = int32(p.number)
		case p.last && m == generate:
			slots[i] = p.slot
			program.Values[uint64](in.keys)[i], floats(in.uniform)[i] = p.key, decoding.Uniform(p.key, p.end)
			floats(in.temperatures)[i], ints(in.topK)[i], floats(in.topP)[i], floats(in.minP)[i] = p.Temperature, p.TopK, p.TopP, p.MinP
			program.Values[float32](in.penalties)[i] = p.RepetitionPenalty
			if p.MinNewTokens > 0 && stops != nil {
				ints(in.minLengths)[i] = int32(int64(len(p.Prompt)) + p.MinNewTokens)
				copy(stops[i*int(in.stops.Shape[1]):], p.Stop)
			}
		}
	}
}

// writeSeen sets the bits of a sequence that has just been admitted.
func (in inputs) writeSeen(s *sequence) {
	seen := program.Values[uint32](in.seen.At(int64(s.slot)))
	clear(seen)
	decoding.Mark(seen, s.tokens...)
	decoding.Mark(seen, s.Seen...)
}
