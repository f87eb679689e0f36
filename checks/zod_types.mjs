// Zod's common types, for checks/schemas.py. `node zod_types.mjs FOLDER` takes Zod from FOLDER/node_modules.
// It prints their schemas as one line. Then it answers each line of [name, reply] with Zod's complaint, or null.
import { createRequire } from "node:module";
import { resolve } from "node:path";
import { createInterface } from "node:readline";

const require = createRequire(resolve(process.argv[2], "index.js"));
const { z } = require("zod");
const isZod4 = "toJSONSchema" in z;
const schemaOf = isZod4 ? z.toJSONSchema : require("zod-to-json-schema").zodToJsonSchema;

const colour = z.enum(["red", "rose", "green"]);
const cat = z.object({ kind: z.literal("cat"), lives: z.number().int().default(9) });
const dog = z.object({ kind: z.literal("dog"), barks: z.boolean().optional() });
const tree = z.object({ name: z.string(), children: z.array(z.lazy(() => tree)) });

const types = {
  string: z.string(),
  "bounded string": z.string().min(2).max(8),
  regex: z.string().regex(/^[A-Z]{2}-\d{3}$/),
  password: z.string().regex(/^(?=.*[a-z])(?=.*\d)(?!.*\s)[ -~]{8,12}$/),
  affixes: z.string().startsWith("a-").endsWith(".b"),
  email: z.string().email(),
  url: z.string().url(),
  uuid: z.string().uuid(),
  cuid2: z.string().cuid2(),
  ulid: z.string().ulid(),
  nanoid: z.string().nanoid(),
  emoji: z.string().emoji(),
  date: z.string().date(),
  "datetime with offset": z.string().datetime({ offset: true }),
  duration: z.string().duration(),
  number: z.number(),
  int: z.number().int(),
  "bounded number": z.number().gt(0).lte(1),
  multiple: z.number().int().min(0).max(500).multipleOf(5),
  boolean: z.boolean(),
  null: z.null(),
  literal: z.literal(7),
  enum: colour,
  unknown: z.unknown(),
  nullable: z.string().nullable(),
  nullish: colour.nullish(),
  default: z.number().default(3),
  never: z.object({ gone: z.never().optional() }),
  array: z.array(z.boolean()).min(1).max(3),
  tuple: z.tuple([z.string(), z.number()]),
  "tuple with rest": z.tuple([colour]).rest(z.boolean()),
  record: z.record(z.string(), z.number()),
  "record over an enum": z.record(colour, z.boolean()),
  "record over a pattern": z.record(z.string().regex(/^x_[a-z]+$/), z.boolean()),
  "record over uuids": z.record(z.string().uuid(), z.boolean()),
  "strict object": cat.strict(),
  catchall: dog.catchall(z.boolean()),
  partial: cat.partial(),
  union: z.union([z.string(), z.number(), cat]),
  "discriminated union": z.discriminatedUnion("kind", [cat, dog]),
  intersection: z.intersection(z.object({ a: z.boolean() }), z.object({ b: colour })),
  recursive: tree,
  ...(isZod4 && {
    datetime: z.iso.datetime(),
    time: z.iso.time(),
    ipv4: z.ipv4(),
    ipv6: z.ipv6(),
    hostname: z.hostname(),
    base64: z.base64(),
    "partial record": z.partialRecord(colour, z.boolean()),
    "template literal": z.templateLiteral([z.int(), z.enum(["px", "em"])]),
    json: z.json(),
  }),
};

const records = Object.fromEntries(Object.entries(types).map(([name, value]) => [name, z.object({ value })]));
console.log(JSON.stringify(Object.entries(records).map(([name, record]) => [name, schemaOf(record)])));
for await (const line of createInterface({ input: process.stdin })) {
  const [name, reply] = JSON.parse(line);
  console.log(JSON.stringify(records[name].safeParse(JSON.parse(reply)).error?.issues[0].message ?? null));
}
