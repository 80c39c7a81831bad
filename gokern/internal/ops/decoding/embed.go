package decoding

import (
	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// Embed gives weight[tokens] * scale. A negative token stands for last[-1 - token].
var Embed = declare(&ops.Op{
	Name: "embed_tokens",
	Params: []ops.Param{
		{Name: "tokens", Types: int32s}, {Name: "last", Types: int32s}, {Name: "weight", Types: elements}, {Name: "scale", Role: ops.Scalar},
	},
	Results: []ops.Result{{Name: "out", Like: "weight"}},
	Shapes:  "tokens[rows] last[slots] weight[vocabulary,width] -> [rows,width]",
	Refine: func(_ []ops.Arg, spec *ops.Spec) error {
		spec.Bytes = 2 * spec.Results[0].Bytes()
		return nil
	},
	GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		const threads = 256
		weight := args[2]
		b.Launch(ops.Kernel{
			Name: "embed_tokens_" + weight.Type.Short(), Header: "decoding/embed.cuh", Design: "EmbedTokens",
			Config: ops.Config{"Element": weight.Type, "Threads": threads},
		}, tiles(out[0].Shape[0], width(weight), threads, threads),
			addresses(new(ops.Params).Address("out", out[0]), args, "tokens", "last", "weight").Stride("row_step", weight.View, 0).
				Stride("column_step", weight.View, 1).Int("width", width(weight)).Number("scale", args[3], tensor.Float64))
		return nil
	},
	Samples: func(add func(...ops.Arg)) {
		for _, t := range elements {
			add(sampleInts(8), sampleInts(8), samples.Array(t, 32000, 4096), ops.Constant(1))
		}
	},
	CPU: func(args []ops.Arg, out []ops.View) ops.Task {
		return func(m ops.Memory) error {
			var converter cpu.Converter[float32]
			last, weight, scale := values[int32](m, args[1]), m.Matrix(args[2].View, 0), float32(m.Float(args[3]))
			run := cpu.Make[float32](m.Scope, weight.Cols)
			for row, token := range values[int32](m, args[0]) {
				if token < 0 {
					token = last[-1-token]
				}
				converter.Load(run, weight.Part(int64(token), 0, 1, weight.Cols))
				for i := range run {
					run[i] *= scale
				}
				converter.Store(m.Matrix(out[0], 0).Part(int64(row), 0, 1, weight.Cols), run)
			}
			return nil
		}
	},
})
