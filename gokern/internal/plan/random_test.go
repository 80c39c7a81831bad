package plan

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// This file plans random calls of any family, and holds each launch to the GPU's limits.

// dice makes up calls.
type dice struct{ *rand.Rand }

func oneOf[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }

func (d dice) length() int64 {
	if d.IntN(30) == 0 {
		return oneOf[int64](d, 0, 0, 1<<31-1024, 1<<31-8, 1<<31+1, 1<<32+8)
	}
	return oneOf(d, 1, 1+d.Int64N(9), 1+d.Int64N(70), 8+8*d.Int64N(40), 1+d.Int64N(5000), 64+64*d.Int64N(200), 1<<d.IntN(18))
}

// view lays a shape out in any order, and with gaps, reversals and, unless it is written, repeats.
func (d dice) view(t tensor.DType, shape tensor.Shape, written bool) ops.View {
	v := ops.View{Layout: tensor.Dense(t, shape, nil)}
	if d.IntN(3) == 0 {
		return v
	}
	step := t.Size()
	for _, axis := range d.Perm(len(shape)) {
		v.Strides[axis] = step
		switch d.IntN(24) {
		case 0:
			v.Strides[axis] = -step
		case 1:
			v.Strides[axis] *= ops.Bit(written)
		case 2:
			step = max(step, oneOf[int64](d, 2*step, 2*step, 1<<32, 1<<40-16, 1<<40))
			v.Strides[axis] = step
		}
		grain := oneOf[int64](d, 1, 16, 16)
		step = min(ops.CeilDiv(step*max(shape[axis], 1), grain)*grain, tensor.MaxBytes)
	}
	return v.Moved(oneOf(d, 0, 0, 0, 0, 0, t.Size(), 8))
}

// broadcasting returns a shape that broadcasts to the given one.
func (d dice) broadcasting(shape tensor.Shape) tensor.Shape {
	shape = slices.Clone(shape[oneOf(d, 0, d.IntN(len(shape)+1)):])
	for i := range shape {
		shape[i] = oneOf(d, 1, shape[i], shape[i], shape[i])
	}
	return shape
}

// array returns an argument in any layout.
func (d dice) array(t tensor.DType, shape ...int64) ops.Arg { return d.view(t, shape, false).AsArg() }

// optional returns the argument, or None.
func (d dice) optional(arg ops.Arg) ops.Arg { return oneOf(d, arg, ops.Arg{}) }

// mostBytes is the largest array that a GPU is taken to hold.
const mostBytes = 1 << 37

// complete numbers a call's buffers, and may give it outputs. It reports whether every array fits a GPU, and returns
// any other reason why the call is not valid.
func (d dice) complete(r *Request) (fits bool, err error) {
	for i, arg := range r.Args {
		if r.Args[i].Buffer = i; arg.Kind == ops.Array && (!arg.Fits() || arg.Type.Size()*arg.Count() > mostBytes) {
			return false, nil
		}
	}
	spec, err := check(*r)
	if len(spec.Results) == 0 {
		return false, err
	}
	given := d.IntN(2) == 0
	for i, result := range spec.Results {
		if !result.Fits() || result.Bytes() > mostBytes {
			return false, nil
		}
		if given {
			r.Out = append(r.Out, d.view(result.Type, result.Shape, true))
			r.Out[i].Buffer = len(r.Args) + i
		}
	}
	if _, err := check(*r); err != nil {
		r.Out = nil // its gaps make it too long
	}
	return true, nil
}

// tensorMap is what [ops.Params.TensorMap] or [ops.Params.Im2colMap] wrote, innermost first.
type tensorMap struct {
	start          int64
	shape, strides []int64
	box            [2]int64
	size           int64 // of an element
}

// anyBuffer stands for every array and number of a call.
var anyBuffer uint64

// paramWords returns a launch's parameters, in which addresses count from that of anyBuffer.
func paramWords(l *ops.Launch) []int64 {
	params := l.Params.Fill(make([]byte, l.Params.Size()), ops.Memory{Buffers: slices.Repeat([]ops.Pointer{unsafe.Pointer(&anyBuffer)}, 32)})
	words := make([]int64, len(params)/8)
	for i := range words {
		words[i] = int64(binary.LittleEndian.Uint64(params[8*i:]))
	}
	return words
}

func tensorMaps(l *ops.Launch) (maps []tensorMap) {
	for w := range slices.Chunk(paramWords(l)[:16*l.TensorMaps], 16) {
		start, rank := w[0]-int64(uintptr(unsafe.Pointer(&anyBuffer))), 3+ops.Bit(w[4] != 0)
		maps = append(maps, tensorMap{start, w[1:][:rank], w[5:][:rank-1], [2]int64(w[8:10]), 2 + 2*ops.Bit(w[10] == 11)})
	}
	return maps
}

func (m tensorMap) empty() bool { return m.box[0]*m.box[1] == 0 }

// encodes reports whether the driver takes the map, and a kernel's 32-bit coordinates reach all of it.
func (m tensorMap) encodes() bool {
	unaligned := slices.ContainsFunc(append([]int64{m.start, m.box[0] * m.size}, m.strides...), func(n int64) bool { return n%16 != 0 })
	return !unaligned && max(m.box[0], m.box[1]) <= 256 && slices.Min(m.shape) >= 1 && slices.Max(m.shape) < 1<<31 &&
		slices.Min(m.strides) >= 1 && slices.Max(m.strides) < 1<<40
}

// randomFamily is a family of operations to plan at random.
type randomFamily struct {
	call func(dice) Request // valid, but for the size of its arrays

	// Optional: whether a refusal of the default is expected, and what else must hold of a launch.
	excused func(Request, *Plan, error) bool
	launch  func(Request, *ops.Launch) error
}

// partition is a small part of a GPU, as a green context or a MIG slice is.
var partition = driver.Properties{Name: "4 SMs of an H100", Arch: 90, SMs: 4, ThreadsPerSM: 2048, SharedPerBlock: 227 << 10, L2Bytes: 5 << 20, Cluster: 2}

// planAtRandom plans so many calls for every sample GPU, by the default and by one named variant, which may refuse.
func (f randomFamily) planAtRandom(t *testing.T, calls int) {
	d, planned, failures := dice{rand.New(rand.NewPCG(1, 2))}, 0, 0
	for range calls {
		r := f.call(d)
		fits, err := d.complete(&r)
		if err != nil {
			t.Fatalf("%s: %v\n%+v", r.Op.Name, err, r.Args)
		}
		if !fits {
			continue
		}
		planned++
		for _, gpu := range append(samples.GPUs, partition) {
			for _, r.Variant = range []string{ops.Default, oneOf(d, r.Op.Names()...)} {
				r.GPU, r.OnHost = &gpu, d.IntN(16) == 0 && !r.Op.Internal
				if err := f.check(r); err != nil {
					t.Errorf("%s, %s on %s, from the host %t: %v\n%+v into %+v", r.Op.Name, r.Variant, gpu.Name, r.OnHost, err, r.Args, r.Out)
					if failures++; failures == 10 {
						t.FailNow()
					}
				}
			}
		}
	}
	if planned < calls/2 {
		t.Errorf("only %d of %d calls fit a GPU", planned, calls)
	}
}

func (f randomFamily) check(r Request) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("panic: %v", value)
		}
	}()
	p, err := Make(r)
	switch {
	case err == nil:
		return f.checkSteps(r, p)
	case r.Variant != ops.Default && strings.HasPrefix(err.Error(), "variant"), f.excused != nil && f.excused(r, p, err):
		return nil
	}
	return err
}

func (f randomFamily) checkSteps(r Request, p *Plan) (err error) {
	for _, step := range p.Steps {
		if step.Staging != nil {
			err = f.checkSteps(r, step.Staging.First)
		} else if step.Launch != nil {
			err = f.checkLaunch(r, step.Launch)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (f randomFamily) checkLaunch(r Request, l *ops.Launch) error {
	if !withinLimits(l, r.GPU) || l.Cluster > r.GPU.Cluster || l.Grid[0]%max(l.Cluster, 1) != 0 || r.GPU.Arch < 90 && l.Cluster+l.TensorMaps > 0 {
		return fmt.Errorf("%s has the geometry %+v", l.Source.Name, l.Geometry)
	}
	if l.TensorMaps > 0 {
		for i, m := range tensorMaps(l) {
			if !m.empty() && !m.encodes() {
				return fmt.Errorf("map %d of %s is %+v", i, l.Source.Name, m)
			}
		}
	}
	if f.launch == nil {
		return nil
	}
	return f.launch(r, l)
}

// gridTooSmall excuses the refusal of a result so large that it may need 2^31 blocks.
func gridTooSmall(_ Request, p *Plan, err error) bool {
	tooMany := strings.Contains(err.Error(), "blocks for this input") || strings.Contains(err.Error(), "tiles for this input")
	return tooMany && p.Results[0].Count() > ops.MaxCoordinate
}
