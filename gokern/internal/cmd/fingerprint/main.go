// Command fingerprint prints a hash of what each sample GPU gets for each sample call and variant: the plan's steps, with
// their parameters and machine code. Names and source text do not count. tools/fingerprint.py compares two commits by it.
package main

import (
	"bytes"
	"crypto/sha256"
	"debug/elf"
	"encoding/binary"
	"flag"
	"fmt"
	"io"
	"log"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unsafe"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/jit"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/plan"
	"gokern/gokern/internal/samples"
)

func main() {
	nvrtcPath, cache := flag.String("nvrtc", "", "the library's path"), flag.String("cache", "", "a folder for the cubins")
	archs, families := flag.String("archs", "", "such as 80,90; all by default"), flag.String("families", "", "all by default")
	flag.Parse()
	nvrtc, err := jit.OpenNVRTC(*nvrtcPath)
	if err != nil {
		log.Fatal(err)
	}
	wanted := func(list, name string) bool { return list == "" || slices.Contains(strings.Split(list, ","), name) }
	var workers sync.WaitGroup
	turns := make(chan struct{}, runtime.GOMAXPROCS(0))
	for _, gpu := range samples.GPUs {
		code := machineCode{compiler: jit.Compiler{NVRTC: nvrtc, Arch: gpu.Arch, Cache: jit.Cache(*cache)}}
		for _, call := range samples.Calls() {
			if !wanted(*archs, strconv.Itoa(gpu.Arch)) || !wanted(*families, call.Op.Family) {
				continue
			}
			for _, variant := range call.Op.Names() {
				turns <- struct{}{}
				workers.Go(func() {
					defer func() { <-turns }()
					fmt.Printf("%s\tsm_%d %s(%s) %s\t%s\n", call.Op.Family, gpu.Arch, call.Op.Name, spelled(given(call)), variant,
						code.fingerprint(&gpu, call, variant))
				})
			}
		}
	}
	workers.Wait()
}

// given returns a call's arguments without the last ones that were added after a release and are None, so that adding one
// changes no fingerprint.
func given(call samples.Call) []ops.Arg {
	count := len(call.Args)
	for count > 0 && call.Op.Params[count-1].Default != "" && call.Args[count-1].Kind == ops.None {
		count--
	}
	return call.Args[:count]
}

func spelled(args []ops.Arg) string {
	words := make([]string, len(args))
	for i, arg := range args {
		if words[i] = arg.Spelled(); arg.Kind == ops.Array {
			words[i] = fmt.Sprintf("%v%v/%v+%d", arg.Type, []int64(arg.Shape), arg.Strides, arg.Phase)
		}
	}
	return strings.Join(words, ", ")
}

// machineCode hashes each kernel once.
type machineCode struct {
	compiler jit.Compiler
	hashes   sync.Map // jit.Source to func() []byte
}

func (m *machineCode) fingerprint(gpu *driver.Properties, call samples.Call, variant string) string {
	p, err := plan.Make(plan.Request{Op: call.Op, Args: call.Args, Variant: variant, GPU: gpu})
	if err != nil {
		return "refused"
	}
	h := sha256.New()
	write(h, p.Scratch)
	for _, step := range p.Steps {
		switch l, g, f := step.Launch, step.Gemm, step.FFT; {
		case l != nil:
			write(h, l.Grid, l.Block, l.Shared, l.Dependent, l.Cluster, l.TensorMaps, words(l.Params, call), m.of(l.Source))
		case g != nil:
			write(h, g.Batch, g.M, g.N, g.K, g.TF32, g.Workspace.Buffer, g.Workspace.Offset, g.Workspace.Shape)
			for _, x := range []ops.Matrix{g.A, g.B, g.Out} {
				write(h, x.Buffer, x.Offset, x.Type, x.ColumnMajor, x.Leading, x.BatchStride)
			}
		default:
			write(h, f.Transform, f.Inverse, f.In.Buffer, f.In.Offset, f.Out.Buffer, f.Out.Offset)
		}
	}
	return fmt.Sprintf("%x", h.Sum(nil)[:8])
}

func write(to io.Writer, values ...any) { _, _ = fmt.Fprintln(to, values...) } // a hash takes anything

// words returns a launch's parameters, with each address as its distance from the first buffer's. Those are the words that
// move with the buffers.
func words(p *ops.Params, call samples.Call) []uint64 {
	const buffers = 64
	var filled [2][]byte
	var numbers [2][buffers]float64
	for turn := range filled {
		memory := ops.Memory{}
		for i := range buffers {
			numbers[turn][i] = float64(i)
			memory.Buffers = append(memory.Buffers, unsafe.Pointer(&numbers[turn][i]))
		}
		kept := len(given(call))
		memory.Buffers = slices.Insert(memory.Buffers, kept, make([]ops.Pointer, len(call.Args)-kept)...)
		filled[turn] = p.Fill(make([]byte, p.Size()), memory)
	}
	found := make([]uint64, p.Size()/8)
	for i := range found {
		if found[i] = binary.LittleEndian.Uint64(filled[0][8*i:]); found[i] != binary.LittleEndian.Uint64(filled[1][8*i:]) {
			found[i] -= uint64(uintptr(unsafe.Pointer(&numbers[0])))
		}
	}
	return found
}

// addresses is the section with those of a module's variables, which grows with every constexpr variable that a header has.
const addresses = ".nv.constant4"

// of returns a hash of a kernel's instructions and constants, and of the size of its static shared memory.
func (m *machineCode) of(source jit.Source) []byte {
	once, _ := m.hashes.LoadOrStore(source, sync.OnceValue(func() []byte {
		cubin, err := m.compiler.Cubin(source)
		var file *elf.File
		if err == nil {
			file, err = elf.NewFile(bytes.NewReader(cubin))
		}
		if err != nil {
			log.Fatal(err)
		}
		h := sha256.New()
		for _, s := range file.Sections {
			if strings.HasPrefix(s.Name, ".nv.shared") {
				write(h, s.Size)
			} else if strings.HasPrefix(s.Name, ".text") || (strings.HasPrefix(s.Name, ".nv.constant") && s.Name != addresses) {
				if _, err := io.Copy(h, s.Open()); err != nil {
					log.Fatal(err)
				}
			}
		}
		return h.Sum(nil)
	}))
	return once.(func() []byte)()
}
