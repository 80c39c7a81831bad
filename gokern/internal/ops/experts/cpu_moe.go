package experts

import (
	"cmp"
	"slices"
	"sync"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// batchRows of an expert go through its layers at once, which bounds the working memory.
const batchRows = 1024

// worker is one goroutine's memory.
type worker[T vec.Float] struct {
	cpu.Converter[T]
	in, grad, out, spare cpu.Buffer[T]
	factors              [3][gateRun]T
}

// eachRow visits rows of about so many elements on all cores.
func eachRow[T vec.Float](m ops.Memory, pool *sync.Pool, rows, width int64, visit func(w *worker[T], row int64)) error {
	return cpu.Each(m.Scope, pool, rows, ops.CeilDiv(cpu.StepElements, max(width, 1)), visit)
}

func rowOf(m ops.Memory, v ops.View, row int64) cpu.Matrix {
	return m.Matrix(v, 0).Part(row, 0, 1, v.Shape[1])
}

// sortPairs returns each expert's first row, and each row's pair.
func sortPairs(m ops.Memory, v ops.View, experts int64) (offsets, order []int64, err error) {
	keys, err := readIntegers(m, v)
	offsets, order = make([]int64, experts+2), cpu.Make[int64](m.Scope, v.Count())
	for lo, hi := range cpu.Steps(m.Scope, len(keys)) {
		for _, key := range keys[lo:hi] {
			if key < 0 || key > experts {
				return nil, nil, cmp.Or(err, fault.New(fault.Value, "experts has %d, but must be from 0 to %d, which stands for none", key, experts))
			}
			offsets[key+1]++
		}
	}
	for expert := range experts {
		offsets[expert+1] += offsets[expert]
	}
	next := slices.Clone(offsets)
	for lo, hi := range cpu.Steps(m.Scope, len(keys)) {
		for pair := lo; pair < hi; pair++ {
			order[next[keys[pair]]] = int64(pair)
			next[keys[pair]]++
		}
	}
	return offsets[:experts+1], order, err
}

// working returns a matrix in new memory, which it adds to m.
func working(m *ops.Memory, t tensor.DType, rows, columns int64) ops.View {
	v := ops.View{Layout: tensor.Dense(t, tensor.Shape{rows, columns}, nil), Buffer: len(m.Buffers)}
	m.Buffers = append(slices.Clip(m.Buffers), unsafe.Pointer(&cpu.Make[uint64](m.Scope, v.Bytes()/8+1)[0]))
	return v
}

// mixOnCPU rounds only the gate's values and the result. A token's experts are added in the order of their numbers.
func mixOnCPU[T vec.Float](m ops.Memory, c mixture, out ops.View) error {
	offsets, order, err := sortPairs(m, c.keys, c.down.experts)
	if err != nil {
		return err
	}
	t, tokens, topK, width, inner := out.Type, out.Shape[0], c.keys.Shape[1], c.down.n, c.down.k
	most := min(offsets[c.down.experts], batchRows)
	x, gateUp := working(&m, t, most, width), working(&m, t.Compute(), most, 2*inner)
	hidden, results := working(&m, t, most, inner), working(&m, t.Compute(), most, width)
	sums, weights := working(&m, t.Compute(), tokens, width), working(&m, t.Compute(), tokens, topK)
	run := func(v ops.View, row int64) []T { return vec.View[T](m.Address(at(v, row)), int(v.Shape[1])) }
	for _, given := range [][2]ops.View{{sums, c.residual}, {weights, c.weights}} {
		if given[1].Present() && given[1].Count() > 0 {
			err = cmp.Or(err, cpu.Convert(m.Array(given[0]), m.Array(given[1])))
		}
	}
	g, pool := onHost[T](m, c.gate), new(sync.Pool)
	for expert := range c.down.experts {
		for pairs := range slices.Chunk(order[offsets[expert]:offsets[expert+1]], batchRows) {
			rows := int64(len(pairs))
			top := func(v ops.View) ops.View { return slice(v, 0, 0, rows) }
			for row, pair := range pairs {
				rowOf(m, x, int64(row)).Set(rowOf(m, c.x, pair/topK))
			}
			if err = cmp.Or(err, c.gateUp.multiply(m, top(gateUp), top(x), expert)); err != nil {
				return err
			}
			err = eachRow(m, pool, rows, 4*inner, func(w *worker[T], row int64) {
				g.eachRun(w, run(gateUp, row), func(first int, _, ups, activated []T) {
					vec.Mul(ups, ups, activated)
					w.Store(rowOf(m, hidden, row).Part(0, int64(first), 1, gateRun), ups)
				})
			})
			err = cmp.Or(err, c.down.multiply(m, top(results), top(hidden), expert))
			for row, pair := range pairs {
				sum, result := run(sums, pair/topK), run(results, int64(row))
				weight := run(weights, pair/topK)[pair%topK]
				for i, value := range result {
					sum[i] += weight * value
				}
			}
		}
	}
	if err != nil {
		return err
	}
	return cpu.Convert(m.Array(out), m.Array(sums))
}
