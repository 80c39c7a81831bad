package plan

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/jit"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/decoding"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// sampleKernel is a kernel of the sample calls.
type sampleKernel struct {
	ops.Kernel
	includes, definition string   // its source, cut before its Config
	variants             []string // under which calls get it
}

// tuned reports whether a call gets the kernel without naming a variant.
func (k sampleKernel) tuned() bool { return slices.Contains(k.variants, ops.Default) }

// promotes reports whether the kernel promotes its accumulators, and so may keep its totals, and a few words more, in local memory.
func (k sampleKernel) promotes() bool {
	interval, _ := k.Config["PromotionInterval"].(int64)
	return interval > 0
}

// sampleKernels returns the distinct kernels of the sample calls by their includes, which name the design.
func sampleKernels(t *testing.T, gpu *driver.Properties) map[string][]sampleKernel {
	var launches []*ops.Launch
	variants, reached := map[jit.Source][]string{}, map[string]bool{}
	for _, call := range slices.Backward(samples.Calls(decoding.All...)) { // the widest rows, which spill soonest, come last
		r := Request{Op: call.Op, Args: call.Args}
		for _, r.Variant = range r.Op.Names() {
			r.GPU = gpu
			p, err := Make(r)
			if err != nil && (r.Variant != ops.Default || r.Op.Serves != nil) && fault.KindOf(err) == fault.Value {
				continue // the variant does not claim to serve it
			}
			if err != nil {
				t.Fatalf("%s: %v", r.Op.Name, err)
			}
			reached[r.Op.Name+" "+r.Variant] = true
			for _, step := range p.Steps {
				if step.Launch == nil {
					continue
				}
				source := step.Launch.Source
				if variants[source] == nil {
					launches = append(launches, step.Launch)
				}
				if !slices.Contains(variants[source], r.Variant) {
					variants[source] = append(variants[source], r.Variant)
				}
			}
		}
	}
	for _, op := range ops.All() {
		for _, variant := range op.Names() {
			if !reached[op.Name+" "+variant] && op.GPU != nil && gpu.Arch == 90 { // which has them all
				t.Errorf("no sample call reaches %s's variant %s", op.Name, variant)
			}
		}
	}
	kernels := map[string][]sampleKernel{}
	for _, l := range launches {
		cut := strings.Index(l.Source.Text, "struct Config {")
		includes := l.Source.Text[:cut]
		kernels[includes] = append(kernels[includes], sampleKernel{l.Kernel, includes, l.Source.Text[cut:], variants[l.Source]})
	}
	return kernels
}

var word, lanes = regexp.MustCompile(`[[:alnum:]]+`), regexp.MustCompile(`x\d+$`)

// traits returns what sets a kernel apart from others of its design, sizes aside: its variants, the words of its name, the
// types, routes and functions among its arguments, each switch, and whether each number is above one.
func (k sampleKernel) traits() []string {
	traits := word.FindAllString(lanes.ReplaceAllString(k.Name, ""), -1)
	for _, variant := range k.variants {
		traits = append(traits, "="+variant)
	}
	for name, value := range k.Config {
		switch value := value.(type) {
		case bool:
			traits = append(traits, fmt.Sprint(name, value))
		case int64:
			traits = append(traits, fmt.Sprint(name, value > 1))
		case int:
			traits = append(traits, fmt.Sprint(name, value > 1))
		case tensor.DType:
			traits = append(traits, "<"+value.Short())
		default:
			for _, w := range word.FindAllString(fmt.Sprint(value), -1) {
				traits = append(traits, "<"+w)
			}
		}
	}
	return traits
}

// covering returns few of a design's kernels that between them have every trait, tuned ones where it can.
func covering(kernels []sampleKernel, everyTuned bool) (chosen []sampleKernel) {
	seen := map[string]bool{}
	choose := func(k sampleKernel) {
		chosen = append(chosen, k)
		for _, trait := range k.traits() {
			seen[trait] = true
		}
	}
	unseen := func(k sampleKernel) int {
		return len(slices.DeleteFunc(k.traits(), func(trait string) bool { return seen[trait] }))
	}
	tuned := slices.DeleteFunc(slices.Clone(kernels), func(k sampleKernel) bool { return !k.tuned() })
	if everyTuned {
		for _, k := range tuned {
			choose(k)
		}
	}
	for _, pool := range [][]sampleKernel{tuned, kernels} {
		for len(pool) > 0 {
			best := slices.MaxFunc(pool, func(a, b sampleKernel) int { return unseen(a) - unseen(b) })
			if unseen(best) == 0 {
				break
			}
			choose(best)
		}
	}
	return chosen
}

// Every tuned kernel is compiled for Hopper. Otherwise each design is compiled in each of its variants and with each of
// its traits, though not with every combination of them.
//
// GOKERN_TEST_NVRTC is the library's path. GOKERN_TEST_CUBINS, if set, is a folder that gets each cubin and
// its source, for reading the SASS on a machine with no GPU.
func TestEveryKernelCompiles(t *testing.T) {
	path := os.Getenv("GOKERN_TEST_NVRTC")
	if path == "" {
		t.Skip("GOKERN_TEST_NVRTC is not set")
	}
	nvrtc, err := jit.OpenNVRTC(path)
	if err != nil {
		t.Fatal(err)
	}
	together := 16 // starting the compiler costs as much as a small kernel
	if os.Getenv("GOKERN_TEST_CUBINS") != "" {
		together = 1
	}
	for _, gpu := range samples.GPUs {
		t.Run(fmt.Sprint("sm_", gpu.Arch), func(t *testing.T) {
			t.Parallel()
			for _, kernels := range sampleKernels(t, &gpu) {
				for batch := range slices.Chunk(covering(kernels, gpu.Arch == 90), together) {
					t.Run(batch[0].Name, func(t *testing.T) {
						t.Parallel()
						checkKernels(t, &jit.Compiler{NVRTC: nvrtc, Arch: gpu.Arch}, batch)
					})
				}
			}
		})
	}
}

// checkKernels compiles kernels of one design as one source, in which they are numbered since names repeat.
func checkKernels(t *testing.T, c *jit.Compiler, kernels []sampleKernel) {
	source := jit.Source{Name: kernels[0].Name, Text: kernels[0].includes}
	for i, k := range kernels {
		source.Text += fmt.Sprintf("namespace sample%d {\n%s}\n", i, strings.Replace(k.definition, k.Name+",", fmt.Sprintf("%s_%d,", k.Name, i), 1))
	}
	cubin, log, err := c.NVRTC.Compile(source, append(c.Options(), "--ptxas-options=-v"))
	if err != nil {
		t.Fatalf("%v\n%s", err, source.Text)
	}
	for i, k := range kernels {
		localMemory := regexp.MustCompile(fmt.Sprintf(`for %s_%d\n.* (\d+) bytes stack frame, (\d+) bytes spill stores`, k.Name, i))
		found := localMemory.FindStringSubmatch(log)
		if found == nil {
			t.Fatalf("%s_%d is not in the log:\n%s", k.Name, i, log)
		}
		spilled, _ := strconv.Atoi(found[2])
		if k.tuned() && found[1] != "0" && (!k.promotes() || spilled > 32) {
			t.Errorf("%s with %v uses local memory: %s", k.Name, k.Config, found[0])
		}
	}
	if bytes.Contains(cubin, []byte("__cuda_syscall")) {
		t.Errorf("calls into the driver, which then reserves gigabytes:\n%s", source.Text)
	}
	if strings.Contains(log, "Potential Performance Loss") {
		t.Errorf("has its wgmma serialised:\n%s%s", source.Text, log)
	}
	keepCubin(t, fmt.Sprintf("sm_%d_%s_*.cubin", c.Arch, source.Name), cubin, source.Text+log)
}

func keepCubin(t *testing.T, pattern string, cubin []byte, notes string) {
	folder := os.Getenv("GOKERN_TEST_CUBINS")
	if folder == "" {
		return
	}
	file, err := os.CreateTemp(filepath.Clean(folder), pattern)
	if err == nil {
		_, err = file.Write(cubin)
		err = errors.Join(err, file.Close(), os.WriteFile(file.Name()+".txt", []byte(notes), 0o600))
	}
	if err != nil {
		t.Fatal(err)
	}
}
