package decoding

import (
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// Advance posts each sequence's drawn token to outbox[turns[i], i], and leaves the other arrays as the next step of the same
// sequences needs them. It skips a sequence whose slot is negative.
var Advance = declare(&ops.Op{
	Name: "advance_sequences",
	Params: []ops.Param{
		{Name: "drawn", Types: tensor.Types{tensor.Int64}}, {Name: "slots", Types: int32s}, {Name: "keys", Types: tensor.Types{tensor.Int64}},
		{Name: "outbox", Types: int32s, Mutated: true}, {Name: "turns", Types: int32s, Mutated: true},
		{Name: "tokens", Types: int32s, Mutated: true}, {Name: "last", Types: int32s, Mutated: true},
		{Name: "lengths", Types: int32s, Mutated: true}, {Name: "uniform", Types: tensor.Types{tensor.Float64}, Mutated: true},
		{Name: "seen", Types: int32s, Mutated: true, Optional: true},
	},
	Shapes: "drawn[batch] slots[batch] keys[batch] outbox[depth,capacity] turns[batch] tokens[rows] last[capacity] lengths[batch] " +
		"uniform[batch] seen[capacity,words] ->",
	GPU: func(b *ops.Builder, args []ops.Arg, _ []ops.View) error {
		const threads = 128
		sequences, outbox := args[0].Count(), args[3]
		b.Launch(ops.Kernel{Name: "advance_sequences", Header: "decoding/advance.cuh", Design: "AdvanceSequences", Config: ops.Config{"Threads": threads}},
			ops.Grid(sequences, threads, threads),
			addresses(new(ops.Params), args, "drawn", "slots", "keys", "outbox", "turns", "tokens", "last", "lengths", "uniform", "seen").
				Int("sequences", sequences).Int("depth", outbox.Shape[0]).Int("pitch", width(outbox)).Int("words", width(args[9])))
		return nil
	},
	Samples: func(add func(...ops.Arg)) {
		rows, wide := sampleInts(8), samples.Array(tensor.Int64, 8)
		add(wide, rows, wide, sampleInts(4, 8), rows, rows, rows, rows, samples.Array(tensor.Float64, 8), sampleInts(8, 1000))
	},
	CPU: func(args []ops.Arg, _ []ops.View) ops.Task {
		return func(m ops.Memory) error {
			ints := func(i int) []int32 { return values[int32](m, args[i]) }
			drawn, keys, uniform, seen := values[int64](m, args[0]), values[uint64](m, args[2]), values[float64](m, args[8]), values[uint32](m, args[9])
			outbox, turns, tokens, last, lengths := ints(3), ints(4), ints(5), ints(6), ints(7)
			for i, slot := range ints(1) {
				if slot < 0 {
					continue
				}
				token := int32(max(drawn[i], 0))
				outbox[int(turns[i])*len(last)+i], turns[i] = int32(drawn[i]), (turns[i]+1)%int32(args[3].Shape[0])
				tokens[i], last[slot] = token, token
				lengths[i]++
				uniform[i] = Uniform(keys[i], int64(lengths[i]))
				if seen != nil {
					Mark(seen[int64(slot)*width(args[9]):], token)
				}
			}
			return nil
		}
	},
})

// Mark sets tokens' bits in a row of seen.
func Mark(seen []uint32, tokens ...int32) {
	for _, token := range tokens {
		seen[token/32] |= 1 << (token % 32)
	}
}

// Mix returns one of the numbers of SplitMix64 from the seed key.
func Mix(key, counter uint64) uint64 {
	z := key + (counter+1)*0x9e3779b97f4a7c15
	z = (z ^ z>>30) * 0xbf58476d1ce4e5b9
	z = (z ^ z>>27) * 0x94d049bb133111eb
	return z ^ z>>31
}

// Uniform returns the number in [0, 1) that draws the token after so many of a sequence.
func Uniform(key uint64, length int64) float64 {
	return float64(Mix(key, uint64(length))>>11) * 0x1p-53
}
