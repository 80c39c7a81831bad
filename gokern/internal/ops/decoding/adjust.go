package decoding

import (
	"math"
	"math/bits"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// Adjust writes logits to scores, after any softcap and repetition penalty, and bans the stop tokens of a row whose length is
// below its least. seen has a bit for each slot and token, and stops is padded with -1.
//
// A row goes to the same row of scores or, with scatter, to that of its slot unless that is negative.
var Adjust = declare(&ops.Op{
	Name: "adjust_logits",
	Params: []ops.Param{
		{Name: "scores", Types: float32s, Mutated: true}, {Name: "logits", Types: elements}, {Name: "slots", Types: int32s},
		{Name: "seen", Types: int32s, Optional: true}, {Name: "penalties", Types: float32s},
		{Name: "lengths", Types: int32s}, {Name: "min_lengths", Types: int32s}, {Name: "stops", Types: int32s, Optional: true},
		{Name: "softcap", Role: ops.Scalar, Optional: true}, {Name: "scatter", Role: ops.Flag},
	},
	Shapes: "scores[targets,vocabulary] logits[rows,vocabulary] slots[rows] seen[capacity,words] penalties[batch] lengths[batch] " +
		"min_lengths[batch] stops[batch,most_stops] ->",
	Refine: func(args []ops.Arg, spec *ops.Spec) error {
		spec.Bytes = args[1].Bytes() + 4*args[1].Count()
		return nil
	},
	GPU: func(b *ops.Builder, args []ops.Arg, _ []ops.View) error {
		const threads, unroll = 256, 4
		logits, seen, stops, softcap := args[1], args[3], args[7], args[8]
		b.Launch(ops.Kernel{
			Name: "adjust_logits_" + logits.Type.Short(), Header: "decoding/adjust.cuh", Design: "AdjustLogits",
			Config: ops.Config{
				"Element": logits.Type, "Threads": threads, "Unroll": unroll,
				"Capped": softcap.IsNumber(), "Penalized": seen.Present(), "Scatters": args[9].Int == 1,
			},
		}, tiles(logits.Shape[0], width(logits), threads*unroll, threads),
			addresses(new(ops.Params), args, "scores", "logits", "slots", "seen", "penalties", "lengths", "min_lengths", "stops").
				Stride("pitch", logits.View, 0).Int("vocabulary", width(logits)).Int("words", width(seen)).Int("most_stops", width(stops)).
				Number("softcap", softcap.OrZero(), tensor.Float64))
		return nil
	},
	Samples: func(add func(...ops.Arg)) {
		scores, rows, penalties := samples.Array(tensor.Float32, 8, 32000), sampleInts(8), samples.Array(tensor.Float32, 8)
		for _, t := range elements {
			logits := samples.Array(t, 8, 32000)
			add(scores, logits, rows, sampleInts(8, 1000), penalties, rows, rows, sampleInts(8, 2), ops.Constant(30), samples.Setting(0))
			add(scores, logits, rows, samples.None, penalties, rows, rows, samples.None, samples.None, samples.Setting(1))
		}
	},
	CPU: func(args []ops.Arg, _ []ops.View) ops.Task {
		return func(m ops.Memory) error { return adjustOnCPU(m, args) }
	},
})

func adjustOnCPU(m ops.Memory, args []ops.Arg) error {
	scores, logits, slots := values[float32](m, args[0]), m.Matrix(args[1].View, 0), values[int32](m, args[2])
	seen, words, penalties := values[uint32](m, args[3]), width(args[3]), values[float32](m, args[4])
	lengths, minLengths, stops, mostStops := values[int32](m, args[5]), values[int32](m, args[6]), values[int32](m, args[7]), width(args[7])
	softcap := m.Float(args[8].OrZero())
	return cpu.Parallel(logits.Rows, 1, func(lo, hi int64) {
		var converter cpu.Converter[float32]
		for row := lo; row < hi; row++ {
			m.Scope.Check()
			slot, target := int64(slots[row]), row
			if args[9].Int == 1 {
				target = slot
			}
			if target < 0 {
				continue
			}
			x := scores[target*logits.Cols:][:logits.Cols]
			converter.Load(x, logits.Part(row, 0, 1, logits.Cols))
			for i := 0; softcap != 0 && i < len(x); i++ {
				x[i] = float32(softcap * math.Tanh(float64(x[i])/softcap))
			}
			if seen != nil && slot >= 0 {
				penalize(x, seen[slot*words:][:words], penalties[row])
			}
			for _, stop := range stops[row*mostStops:][:mostStops] {
				if stop >= 0 && lengths[row] < minLengths[row] {
					x[stop] = float32(math.Inf(-1))
				}
			}
		}
	})
}

func penalize(scores []float32, seen []uint32, penalty float32) {
	for i, word := range seen {
		for ; word != 0; word &= word - 1 {
			if x := &scores[32*i+bits.TrailingZeros32(word)]; *x < 0 {
				*x *= penalty
			} else {
				*x /= penalty
			}
		}
	}
}
