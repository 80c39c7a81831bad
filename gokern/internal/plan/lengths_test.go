package plan

import (
	"slices"
	"strings"
	"testing"

	"gokern/gokern/internal/jit"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/quantized"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// callsOfAModel returns those of a transformer's block that depend on the prompt's length.
func callsOfAModel(tokens int64) map[string][]ops.Arg {
	const width, t = 4096, tensor.BFloat16
	x, none, heads := samples.Array(t, 1, tokens, width), samples.None, samples.Array(t, 1, 8, tokens, 128)
	weight := func(outputs int64) []ops.Arg { return []ops.Arg{samples.Array(t, outputs, width), none, none, none} }
	packed, format := quantized.SampleWeight(t, width, width, 4, 128)
	return map[string][]ops.Arg{
		"linear":           {x, weight(width)[0], none, none, none, samples.Text("exact")},
		"linear residual":  {x, weight(width)[0], none, none, x, samples.Text("exact")},
		"multi_linear":     slices.Concat([]ops.Arg{x}, weight(width), weight(1024), weight(1024)),
		"gated_linear":     slices.Concat([]ops.Arg{x}, weight(14336), weight(14336), []ops.Arg{samples.Text("silu")}),
		"quantized_linear": {x, packed, none, format},
		"attention":        {samples.Array(t, 1, 32, tokens, 128), heads, heads, none, none, samples.Setting(1)},
	}
}

func TestAPromptOfAnyLengthGetsOneOfFewKernelsThatWereForeseen(t *testing.T) {
	hopper := &samples.GPUs[2]
	for name := range callsOfAModel(1) {
		request := func(tokens int64) Request {
			r := Request{Op: ops.Lookup(strings.Fields(name)[0]), GPU: hopper}
			r.Args = make([]ops.Arg, len(r.Op.Params))
			copy(r.Args, callsOfAModel(tokens)[name])
			for i := range r.Args {
				r.Args[i].Buffer = i
			}
			return r
		}
		foreseen, needed := slices.Collect(request(77).AtOtherLengths()), map[jit.Source]bool{}
		for tokens := int64(1); tokens <= 2048; tokens += 1 + tokens/12 {
			p, err := Make(request(tokens))
			if err != nil {
				t.Fatal(err)
			}
			for source := range p.Sources() {
				if needed[source] = true; !slices.Contains(foreseen, source) {
					t.Errorf("%s: the kernel for %d tokens was not foreseen", name, tokens)
				}
			}
		}
		if len(needed) > 22 {
			t.Errorf("%s needs %d kernels", name, len(needed))
		}
	}
}
