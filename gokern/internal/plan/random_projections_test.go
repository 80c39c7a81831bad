package plan

import (
	"fmt"
	"slices"
	"testing"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/projections"
	"gokern/gokern/internal/ops/quantized"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// projections returns a call whose layers are most often alike and aligned, as one launch needs them.
func (d dice) projections() Request {
	t := oneOf(d, tensor.Float16, tensor.BFloat16, tensor.BFloat16, tensor.BFloat16, tensor.Float32)
	tidy, gated, bits := d.IntN(3) > 0, d.IntN(2) == 0, oneOf[int64](d, 0, 0, 4, 8)
	length, array := d.length, d.array
	if tidy {
		length, array = func() int64 { return ops.RoundUp(d.length(), 8) }, samples.Array
	}
	n, k := length(), length()
	r := Request{Op: projections.MultiLinear, Args: []ops.Arg{array(t, oneOf(d, tensor.Shape{k}, tensor.Shape{d.length(), k}, tensor.Shape{3, d.length(), k})...)}}
	for range 3 - ops.Bit(gated) {
		if !gated {
			n = length()
		}
		weight := []ops.Arg{array(t, n, k), {}, {}}
		if bits > 0 && tidy {
			weight[0], weight[2] = quantized.SampleWeight(t, n, k, bits, 128)
		} else if bits > 0 {
			weight, _ = d.weight(t, nil, n, k)
		}
		r.Args = append(append(r.Args, weight...), d.optional(array(t, n)))
	}
	if gated {
		r.Op, r.Args = projections.GatedLinear, append(r.Args, d.optional(samples.Text("silu")))
	} else {
		clear(r.Args[oneOf(d, 5, 9, 13, 13):])
	}
	r.Args = append(r.Args, d.optional(samples.Text("tf32x3")))
	return r
}

func TestRandomProjectionsArePlannedWithinTheGPUsLimits(t *testing.T) {
	randomFamily{call: dice.projections, excused: gridTooSmall}.planAtRandom(t, 400)
}

func TestWeightsSideBySideAreTiledAsIfJoined(t *testing.T) {
	const k = 4096
	hopper := &samples.GPUs[slices.IndexFunc(samples.GPUs, func(gpu driver.Properties) bool { return gpu.Arch == 90 })]
	knobs := func(name string, args ...ops.Arg) string {
		p, err := Make(Request{Op: ops.Lookup(name), Args: args, GPU: hopper, Variant: ops.Default})
		if err != nil || len(p.Steps) != 1 {
			t.Fatalf("%s has the plan %+v: %v", name, p, err)
		}
		delete(p.Knobs, "split_k")
		return fmt.Sprint(p.Knobs)
	}
	weight := func(n int64) ops.Arg { return samples.Array(tensor.BFloat16, n, k) }
	for _, m := range []int64{1, 32, 300, 16384} {
		var none ops.Arg
		apart := knobs("multi_linear", weight(m), weight(4096), none, none, none, weight(1024), none, none, none, weight(1024), none, none, none, none)
		if joined := knobs("linear", weight(m), weight(6144), none, none, none, samples.Text("exact")); apart != joined {
			t.Errorf("%d rows have %s, but joined %s", m, apart, joined)
		}
	}
}
