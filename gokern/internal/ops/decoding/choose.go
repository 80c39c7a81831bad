package decoding

import (
	"math"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// choiceParams are the first parameters of both routers.
var choiceParams = []ops.Param{
	{Name: "experts", Types: int32s, Mutated: true}, {Name: "weights", Types: float32s, Mutated: true},
	{Name: "ends", Types: int32s}, {Name: "normalized", Role: ops.Flag},
}

const (
	choiceShapes = "experts[rows,top_k] weights[rows,top_k] ends[rows] "

	mostChosen  = 32   // a lane keeps each
	mostExperts = 1024 // a warp holds their logits in registers
)

// ChooseExperts writes the experts with the greatest logits, the best first, and their weights: the softmax of all logits or, if
// they are normalized, of the chosen ones. A row that ends at 0 is padding, and gets the number of experts, which means none.
var ChooseExperts = declare(&ops.Op{
	Name:   "choose_experts",
	Params: append(choiceParams[:4:4], ops.Param{Name: "logits", Types: elements}),
	Shapes: choiceShapes + "logits[rows,count] ->",
	Refine: func(args []ops.Arg, _ *ops.Spec) error { return checkChoice(args, width(args[4])) },
	GPU: func(b *ops.Builder, args []ops.Arg, _ []ops.View) error {
		const warps = 4
		logits := args[4]
		params, config := choice(args, width(logits))
		b.Launch(ops.Kernel{
			Name: "choose_experts_" + logits.Type.Short(), Header: "decoding/choose.cuh", Design: "ChooseExperts",
			Config: config.With(ops.Config{"Element": logits.Type, "Threads": 32 * warps}),
		}, ops.Grid(logits.Shape[0], warps, 32*warps),
			params.Address("logits", logits.View).Stride("pitch", logits.View, 0).Int("rows", logits.Shape[0]))
		return nil
	},
	Samples: func(add func(...ops.Arg)) {
		add(append(sampleChoice(64, 8, 1), samples.Array(tensor.BFloat16, 64, 128))...)
		add(append(sampleChoice(64, 4, 0), samples.Array(tensor.Float32, 64, 60))...)
	},
	CPU: func(args []ops.Arg, _ []ops.View) ops.Task {
		return func(m ops.Memory) error { return chooseOnCPU(m, args) }
	},
})

func sampleChoice(rows, topK, normalized int64) []ops.Arg {
	return []ops.Arg{sampleInts(rows, topK), samples.Array(tensor.Float32, rows, topK), sampleInts(rows), samples.Setting(normalized)}
}

func checkChoice(args []ops.Arg, count int64) error {
	if topK := width(args[0]); topK > min(count, mostChosen) || count > mostExperts {
		return fault.New(fault.Value, "a token gets %d of %d experts, but may get up to %d, of at least as many and at most %d",
			topK, count, mostChosen, mostExperts)
	}
	return nil
}

// choice returns the parameters that start with an ExpertChoice, and its part of the configuration.
func choice(args []ops.Arg, count int64) (*ops.Params, ops.Config) {
	return new(ops.Params).Struct("choice", addresses(new(ops.Params), args, "experts", "weights", "ends")),
		ops.Config{"Experts": count, "TopK": width(args[0]), "Normalized": args[3].Int == 1}
}

func chooseOnCPU(m ops.Memory, args []ops.Arg) error {
	experts, weights, ends := values[int32](m, args[0]), values[float32](m, args[1]), values[int32](m, args[2])
	topK, all := width(args[0]), m.Matrix(args[4].View, 0)
	var converter cpu.Converter[float32]
	logits, taken := make([]float32, all.Cols), make([]bool, all.Cols)
	for row, end := range ends {
		m.Scope.Check()
		chosen, shares := experts[int64(row)*topK:][:topK], weights[int64(row)*topK:][:topK]
		converter.Load(logits, all.Part(int64(row), 0, 1, all.Cols))
		clear(taken)
		for i := range chosen {
			chosen[i] = greatest(logits, taken)
			taken[chosen[i]] = true
		}
		top, total := float64(logits[chosen[0]]), 0.0
		for i, logit := range logits {
			if taken[i] || args[3].Int == 0 {
				total += math.Exp(float64(logit) - top)
			}
		}
		for i, expert := range chosen {
			if shares[i] = float32(math.Exp(float64(logits[expert])-top) / total); end == 0 {
				chosen[i], shares[i] = int32(all.Cols), 0
			}
		}
	}
	return nil
}

// greatest returns the first NaN that is not taken, or else the first of the greatest numbers.
func greatest(logits []float32, taken []bool) int32 {
	best := -1
	for i, logit := range logits {
		switch {
		case taken[i]:
		case math.IsNaN(float64(logit)):
			return int32(i)
		case best < 0 || logit > logits[best]:
			best = i
		}
	}
	return int32(best)
}
