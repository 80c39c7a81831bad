package experts

import (
	"cmp"
	"sync"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
)

func sortOnCPU(m ops.Memory, keys ops.View, experts int64, out []ops.View) error {
	offsets, order, err := sortPairs(m, keys, experts)
	if err != nil {
		return err
	}
	positions := cpu.Make[int64](m.Scope, keys.Count())
	for row, pair := range order {
		positions[pair] = int64(row)
	}
	for i, numbers := range [][]int64{offsets, order, positions} {
		err = cmp.Or(err, cpu.Convert(m.Array(out[i]), asArray(m, numbers, out[i])))
	}
	return err
}

func combineOnCPU[T vec.Float](args []ops.Arg, out ops.View) ops.Task {
	rows, topK, width, experts := args[0].View, args[1].Shape[1], out.Shape[1], args[3].Int
	return func(m ops.Memory) error {
		keys, err := readIntegers(m, args[1].View)
		positions, other := readIntegers(m, args[2].View)
		for pair, key := range keys {
			if key < 0 || key > experts || positions[pair] < 0 || positions[pair] >= rows.Shape[0] {
				err = cmp.Or(err, fault.New(fault.Value, "a choice has the expert %d and the position %d, but one is out of range", key, positions[pair]))
			}
		}
		if err = cmp.Or(other, err); err != nil {
			return err
		}
		return eachRow(m, new(sync.Pool), out.Shape[0], topK*width, func(w *worker[T], token int64) {
			sum := w.out.Take(width)
			clear(sum)
			for pair := token * topK; pair < (token+1)*topK; pair++ {
				if keys[pair] != experts {
					vec.Add(sum, sum, w.Read(w.in.Take(width), rowOf(m, rows, positions[pair])))
				}
			}
			w.Store(rowOf(m, out, token), sum)
		})
	}
}

func gateBackwardOnCPU[T vec.Float](args []ops.Arg, out []ops.View) ops.Task {
	rows, width := args[0].Shape[0], args[0].Shape[1]
	return func(m ops.Memory) error {
		g := onHost[T](m, readGate(args[3:]))
		return eachRow(m, new(sync.Pool), rows, 16*width, func(w *worker[T], row int64) {
			weight, sum := w.Read(w.spare.Take(1), rowOf(m, args[2].View, row))[0], 0.0
			grad, in := w.Read(w.grad.Take(width), rowOf(m, args[0].View, row)), w.Read(w.in.Take(2*width), rowOf(m, args[1].View, row))
			grads, hidden := w.out.Take(2*width), w.spare.Take(width)
			g.eachRun(w, in, func(first int, gates, ups, activated []T) {
				for i, up := range ups {
					a, b := g.places(first+i, int(width))
					value, weighted := activated[i]*up, weight*grad[first+i]
					grads[a], grads[b], hidden[first+i] = weighted*up*g.derivative(gates[i]), weighted*activated[i], weight*value
					sum += float64(value) * float64(grad[first+i])
					if in[a] > g.most {
						grads[a] = 0
					}
					if in[b] > g.most || in[b] < -g.most {
						grads[b] = 0
					}
				}
			})
			w.Store(rowOf(m, out[0], row), grads)
			w.Store(rowOf(m, out[1], row), hidden)
			w.Store(rowOf(m, out[2], row), []T{T(sum)})
		})
	}
}
