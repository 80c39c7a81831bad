package plan

import (
	"fmt"
	"testing"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

func (d dice) product() Request {
	t := oneOf(d, tensor.Float16, tensor.BFloat16, tensor.BFloat16, tensor.Float32, tensor.Float32, tensor.Float64)
	array := func(shape tensor.Shape) ops.Arg { return d.array(t, shape...) }
	m, n, k, batch := d.length(), d.length(), d.length(), tensor.Shape{}
	for range oneOf(d, 0, 0, 0, 1, 1, 2, 5) {
		batch = append(batch, oneOf(d, 1, 2, 3, 7, 12, d.length()))
	}
	operand := func(matrix ...int64) ops.Arg {
		if d.IntN(12) == 0 {
			return array(tensor.Shape{k})
		}
		return array(append(d.broadcasting(batch), matrix...))
	}
	precision, none := samples.Text(oneOf(d, "exact", "tf32", "tf32", "tf32x3")), ops.Arg{}
	r := Request{Op: matmul.Matmul, Args: []ops.Arg{operand(m, k), operand(k, n), precision}}
	if d.IntN(2) == 0 {
		activation := oneOf(d, none, none, samples.Text("relu"), samples.Text("gelu"), samples.Text("gelu_tanh"), samples.Text("silu"))
		r = Request{Op: matmul.Linear, Args: []ops.Arg{r.Args[0], array(tensor.Shape{n, k}), none, activation, none, precision}}
	}
	if spec, err := check(r); err == nil && r.Op == matmul.Linear {
		shape := spec.Results[0].Shape
		r.Args[2] = oneOf(d, none, array(tensor.Shape{n}), array(d.broadcasting(shape)))
		r.Args[4] = d.optional(array(d.broadcasting(shape)))
	}
	return r
}

// checkProductBoxes holds a wgmma launch's maps to what the kernel expects.
func checkProductBoxes(r Request, l *ops.Launch) error {
	if l.TensorMaps == 0 {
		return nil
	}
	config := l.Kernel.Config
	number := func(name string) int64 { return config[name].(int64) }
	if l.Kernel.Design == "MatmulTf32x3" { // whose two warpgroups share a tile, and store it themselves
		config = ops.Config{"MmaM": int64(1), "Warpgroups": int64(2), "ClusterN": int64(1), "KMajorB": true}.With(config)
		config["Pingpong"] = false
	}
	tileM, tileN, tileK := 64*number("MmaM"), number("TileN"), 128/r.Args[0].Type.Size()
	if config["Pingpong"] == false {
		tileM *= number("Warpgroups")
	}

	// The box of each map that the kernel uses, by its offset.
	boxes, at := map[int][2]int64{}, l.Params.Offset
	for _, operand := range []struct {
		whole, edge, rows, kMajor string
		tile, multicast           int64
	}{
		{"a.whole", "a.edge", "job.m", "KMajorA", tileM, number("ClusterN")},
		{"b.whole", "b.edge", "job.n", "KMajorB", tileN, number("ClusterM")},
	} {
		rows, slice := paramWords(l)[at(operand.rows)/8], operand.tile/operand.multicast
		if config[operand.kMajor] == false {
			boxes[at(operand.whole)] = [2]int64{tileK, tileK / operand.multicast}
			continue
		}
		if rows >= slice {
			boxes[at(operand.whole)] = [2]int64{tileK, slice}
		}
		if rows%slice != 0 {
			boxes[at(operand.edge)] = [2]int64{tileK, rows % slice}
		}
	}
	for name, columns := range map[string]int64{"out": 64 * ops.Bit(tileN >= 64), "out_rest": tileN % 64} {
		if store := fmt.Sprint(config["Store"]); store == "tma_store" && columns > 0 {
			boxes[at(name)] = [2]int64{columns, 16}
		} else if store == "transposed_tma_store" && columns > 0 {
			boxes[at(name)] = [2]int64{16, columns}
		}
	}
	for i, m := range tensorMaps(l) {
		if wanted, used := boxes[128*i]; (used || !m.empty()) && m.box != wanted {
			return fmt.Errorf("map %d has the box %v for %v", i, m.box, wanted)
		}
	}
	return nil
}

func TestRandomProductsArePlannedWithinTheGPUsLimits(t *testing.T) {
	randomFamily{call: dice.product, excused: gridTooSmall, launch: checkProductBoxes}.planAtRandom(t, 2000)
}
