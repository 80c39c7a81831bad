package plan

import (
	"strings"
	"testing"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/loss"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

func TestTheOutputLayerTakesUnder2GiBAndPacksNothing(t *testing.T) {
	for _, size := range [][3]int64{{8192, 128256, 2048}, {1 << 20, 128256, 4096}, {30000, 50257, 768}, {70001, 32003, 4096}} {
		for _, softcap := range []ops.Arg{samples.None, ops.Constant(30)} {
			tokens, classes, inputs, yes := size[0], size[1], size[2], samples.Setting(1)
			p, err := Make(Request{Op: loss.WithGradients, GPU: &samples.GPUs[2], Variant: ops.Default, Args: []ops.Arg{
				samples.Array(tensor.BFloat16, tokens, inputs), samples.Array(tensor.BFloat16, classes, inputs), samples.Array(tensor.Int64, tokens),
				samples.None, softcap, samples.Setting(-100), samples.Text("mean"), samples.None, yes, yes, samples.Setting(0),
			}})
			if err != nil {
				t.Fatal(err)
			}
			if p.Scratch > 2<<30 {
				t.Errorf("%v takes %d bytes", size, p.Scratch)
			}
			for _, step := range p.Steps {
				k := step.Launch.Kernel
				if !strings.HasPrefix(k.Header, "loss/") && k.Header != "matmul/wgmma.cuh" && !strings.HasPrefix(k.Name, "scale_rows") {
					t.Errorf("%v launches %s", size, k.Name)
					break
				}
			}
		}
	}
}
