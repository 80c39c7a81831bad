package quantized

import (
	"slices"
	"unsafe"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// A weight's parts are its codes, uint8 (..., n, k), and its scales and int32 zero points, (..., n, groups). Codes and
// zero points are as stored, and codes are in the weight's own order of columns. These two operations run on the host.
var (
	// Pack takes parts whose values fit the format.
	Pack = ops.Register(&ops.Op{
		Name: "quantized_pack", Family: family, Internal: true,
		Params:  []ops.Param{{Name: "codes"}, {Name: "scales"}, {Name: "zeros"}, orderParam, formatParam},
		Results: []ops.Result{{Name: "q"}},
		Refine:  layOutPacked,
		CPU: func(args []ops.Arg, out []ops.View) ops.Task {
			w := weight{must(parseFormat(args[4])), out[0], args[3].View}
			return func(m ops.Memory) error { return w.pack(m, args[0].View, args[1].View, args[2].View) }
		},
	})

	Unpack = ops.Register(&ops.Op{
		Name: "quantized_unpack", Family: family, Internal: true, Params: weightParams,
		Results: []ops.Result{{Name: "codes"}, {Name: "scales"}, {Name: "zeros"}},
		Refine: func(args []ops.Arg, spec *ops.Spec) error {
			w, err := readWeight(args)
			if err == nil {
				spec.Results = w.partLayouts(batch(w.packed))
			}
			return err
		},
		CPU: func(args []ops.Arg, out []ops.View) ops.Task {
			w := must(readWeight(args))
			return func(m ops.Memory) error { return w.unpack(m, out[0], out[1], out[2]) }
		},
	})
)

func (f format) partLayouts(batch tensor.Shape) []tensor.Layout {
	part := func(t tensor.DType, width int64) tensor.Layout {
		return tensor.Dense(t, slices.Concat(batch, tensor.Shape{f.n, width}), nil)
	}
	return []tensor.Layout{part(tensor.Uint8, f.k), part(f.scales, f.groups()), part(tensor.Int32, f.groups())}
}

func layOutPacked(args []ops.Arg, spec *ops.Spec) error {
	f, err := parseFormat(args[4])
	if err != nil {
		return err
	}
	lead := batch(asMatrix(args[0].View))
	for i, wanted := range f.partLayouts(lead) {
		if args[i].Type != wanted.Type || !slices.Equal(args[i].Shape, wanted.Shape) {
			return fault.New(fault.Value, "a part is %v %v, but its format needs %v %v",
				args[i].Type, args[i].Shape, wanted.Type, wanted.Shape)
		}
	}
	packed := f.packedLayout(lead)
	_, err = readWeight([]ops.Arg{ops.View{Layout: packed}.AsArg(), args[3], args[4]})
	spec.Results = []tensor.Layout{packed}
	return err
}

func (w weight) pack(m ops.Memory, codes, scales, zeros ops.View) error {
	order := w.columnsOf(m)
	return w.eachSlab(m, func() func(slab) {
		h := new(packer)
		return func(s slab) {
			h.writeAll(s, s.part(m, codes), order)
			clear(s.bytes[s.codeBytes():])
			scales, zeros := s.part(m, scales), s.part(m, zeros)
			for group := range w.groups() {
				r := s.record(group)
				r.scaleColumn(s.height).Set(scales.Part(0, group, slabRows, 1))
				for row := range s.height {
					r.setZero(row, *(*int32)(zeros.At(row, group)))
				}
			}
		}
	})
}

func (w weight) unpack(m ops.Memory, codes, scales, zeros ops.View) error {
	order := w.columnsOf(m)
	return w.eachSlab(m, func() func(slab) {
		h, points := new(packer), new([slabRows]int32)
		return func(s slab) {
			codes, scales, zeros := s.part(m, codes), s.part(m, scales), s.part(m, zeros)
			for start := int64(0); start < w.k; start += stepColumns {
				h.readPanel(s, start)
				panel := panelMatrix(unsafe.Pointer(&h.codes), tensor.Uint8, s.height, min(stepColumns, w.k-start))
				scatter(codes, panel, order, start)
			}
			for group := range w.groups() {
				r := s.record(group)
				scales.Part(0, group, slabRows, 1).Set(r.scaleColumn(s.height))
				r.readZeros(points)
				for row, zero := range points[:s.height] {
					*(*int32)(zeros.At(int64(row), group)) = zero
				}
			}
		}
	})
}
