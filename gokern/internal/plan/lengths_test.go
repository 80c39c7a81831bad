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
	fp8, byRows := quantized.SampleFloating(t, 2048, width, 8, 0)
	codes, scales := samples.Array(tensor.Float8E4M3, tokens, width), samples.Array(tensor.Float32, tokens, 1)
	rows, experts := samples.Array(t, tokens, width), samples.Array(tensor.Int64, tokens, 2)
	return map[string][]ops.Arg{
		"scaled_linear": {codes, scales, fp8, none, byRows, none, none, none, samples.Text("bfloat16")},
		"moe": {
			rows, samples.Array(t, 32, 1024, width), none, none, none, samples.Array(t, 32, width, 512), none, none, none,
			experts, samples.Array(t, tokens, 2), samples.Text("silu"), samples.Setting(0), ops.Constant(1),
		},
		"linear":           {x, weight(width)[0], none, none, none, samples.Text("exact")},
		"linear residual":  {x, weight(width)[0], none, none, x, samples.Text("exact")},
		"multi_linear":     slices.Concat([]ops.Arg{x}, weight(width), weight(1024), weight(1024)),
		"gated_linear":     slices.Concat([]ops.Arg{x}, weight(14336), weight(14336), []ops.Arg{samples.Text("silu")}),
		"quantized_linear": {x, packed, none, format},
		"attention":        {samples.Array(t, 1, 32, tokens, 128), heads, heads, none, none, samples.Setting(1)},
	}
}

func onHopper(name string, args []ops.Arg) Request {
	r := Request{Op: ops.Lookup(strings.Fields(name)[0]), GPU: &samples.GPUs[2]}
	r.Args = make([]ops.Arg, len(r.Op.Params))
	copy(r.Args, args)
	for i := range r.Args {
		r.Args[i].Buffer = i
	}
	return r
}

func TestCallsThatDifferInLengthAreForeseenOnceOrNever(t *testing.T) {
	for name, short := range callsOfAModel(5) {
		first, ok := onHopper(name, short).AtAnyLength()
		if second, _ := onHopper(name, callsOfAModel(900)[name]).AtAnyLength(); !ok || first != second {
			t.Errorf("%s has the keys %q and %q", name, first, second)
		}
	}
	masked := callsOfAModel(5)["attention"]
	masked[3] = samples.Array(tensor.Bool, 5, 5)
	if key, ok := onHopper("attention", masked).AtAnyLength(); ok {
		t.Errorf("a masked call has the key %q, and so would each of its lengths", key)
	}
}

func TestAPromptOfAnyLengthGetsOneOfFewKernelsThatWereForeseen(t *testing.T) {
	for name := range callsOfAModel(1) {
		request := func(tokens int64) Request { return onHopper(name, callsOfAModel(tokens)[name]) }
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
		if products := 1 + ops.Bit(name == "moe"); int64(len(needed)) > 22*products {
			t.Errorf("%s needs %d kernels", name, len(needed))
		}
	}
}
